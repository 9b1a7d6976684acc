"""Works out what memory each test took, from its framework's counters and the driver's readings.

`tracker.TestMemoryTracker` is the way in, and `estimate.py` has the formula.
"""
