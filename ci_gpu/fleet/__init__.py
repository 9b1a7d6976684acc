"""Views across several jobs, built from Reports that come from JSON files or from recordings.

The entry point is `collect.py`, which finds and opens the reports. `overview.py` and `rank.py` compute the
figures. Each `*_view.py` module turns one command's result into JSON, and into the blocks of
`ci_gpu.report.blocks`.
"""
