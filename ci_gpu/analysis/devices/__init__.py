"""Works out what each device did, and whose it is.

`all_devices.py` is the way in, and `incidents.py` lists gaps and faults. `owners.py` also runs by itself,
live in the sidecar.
"""
