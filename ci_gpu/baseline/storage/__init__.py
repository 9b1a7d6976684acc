"""Stores a baseline on disk. The entry points are `read_baseline` and `changing` in `file.py`."""
