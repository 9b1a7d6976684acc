"""Works out when the devices were idle, and why.

The entry point is `tracker.py`, whose results `stretches.py` accumulates. `stall.py` detects hangs, and is
also used on its own, live in the sidecar.
"""
