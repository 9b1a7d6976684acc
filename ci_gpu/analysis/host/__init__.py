"""Works out what the job used of its host.

`track.py` is the way in. `use.py` has the sums of samples that phases, tests and idle time need too.
"""
