"""Works out what each device did, and whether it belongs to the job.

The entry point is `all_devices.py`. `incidents.py` lists gaps and faults. `owners.py` is also used on its
own, live in the sidecar. Other folders of the analysis learn who held a device's memory from `occupancy.py`,
and which device a framework means from `framework_devices.py`.
"""
