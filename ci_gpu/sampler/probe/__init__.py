"""The code of a probe, the child process that calls one vendor's driver or tool.

The way in is `main.main`. It opens a source and hands it to a `poller.Poller`, which keeps the schedule.
"""
