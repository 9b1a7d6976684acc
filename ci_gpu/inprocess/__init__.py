"""What runs inside the job's own Python.

The way in is `marker.Marker`, whose pytest hooks measure each test through `counters.py`.

The folder is copied into the job, so it imports only the standard library and pytest, by relative names, and
runs on 3.8. It never raises into the job, prints, starts a thread, imports a framework or starts CUDA.
"""
