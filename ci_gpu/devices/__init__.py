"""Finds and reads each vendor's accelerators.

The way in is `vendors.py`, which lists the vendors, and `source.py`, which says what each of them provides. A
vendor is one file or one folder, and `common/` holds what they share. A vendor's code may hang or crash, so
only a probe process runs it.
"""
