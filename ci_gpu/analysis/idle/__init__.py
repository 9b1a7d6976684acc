"""Works out when the devices were idle, and why.

The entry point is `tracker.py`, whose results `periods.py` accumulates. A "period" is unbroken idleness, and
a "stretch" is the part of a period that has one cause.
"""
