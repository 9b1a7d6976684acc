"""What runs inside the job's own Python.

It is copied there, so it imports only the standard library and pytest, by relative names, and runs on 3.8.
It never raises into the job, prints, starts a thread, imports a framework or starts CUDA.
"""
