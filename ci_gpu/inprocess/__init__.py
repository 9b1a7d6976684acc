"""What runs inside the job's own Python.

`hook.py` is the start-up hook, with which each Python process of the job begins.
`recorder.TestRecorder` measures each test through `counters.py`. pytest drives it through `marker.py`, and
unittest through `unittest_adapter.py`.

The folder is copied into the job, so it imports only the standard library and pytest, by relative names, and
runs on 3.8. It never raises into the job, prints, starts a thread, imports a framework or starts CUDA.
"""
