"""Views across jobs, made from their Reports, whether those come from JSON or from recordings.

The way in is `collect.py`, which finds and opens the reports. `overview.py` and `rank.py` work the figures
out. Each `_view.py` turns one command's result into JSON, and into the blocks that `page.py` lays out.
"""
