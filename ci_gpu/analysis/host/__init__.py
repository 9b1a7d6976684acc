"""Works out the job's use of its host.

The entry point is `track.py`. `use.py` aggregates host samples, and is also used for phases, tests and idle
time.
"""
