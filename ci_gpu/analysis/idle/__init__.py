"""Works out when the devices were idle, and why.

`tracker.py` is the way in, and adds up its results in `stretches.py`. `stall.py` looks for a hang. It also
runs by itself, live in the sidecar.
"""
