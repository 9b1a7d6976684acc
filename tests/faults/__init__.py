"""Real jobs under faults of the driver, the receiver, the host and the input.

`--long` runs every fault, and a week of samples on a fast clock, in which memory may grow by 2 MiB at most.
Without it a quick part runs, which allows the sampler 6 s to exit instead of 2.5 s.
"""
