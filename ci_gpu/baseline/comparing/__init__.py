"""Compares a run with earlier runs. The entry point is `compare.py`, which returns a `Comparison`."""
