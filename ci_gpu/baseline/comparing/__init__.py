"""Compares a run with earlier runs. The way in is `compare.py`, which returns a `Comparison`."""
