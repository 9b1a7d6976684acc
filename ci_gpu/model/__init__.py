"""The values that all stages pass along: records, metrics and units.

Import the module that you need. `records.py` has what a recording is made of.
"""
