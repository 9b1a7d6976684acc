"""The data types that all stages share: records, metrics and units.

There is no single entry point. Start with `records.py`, which defines the contents of a recording.
"""
