"""Works out each test's memory use, from its framework's counters and the driver's readings.

The entry point is `tracker.TestMemoryTracker`. `estimate.py` has the formula, and `with_children.py` adds
what subprocesses report.
"""
