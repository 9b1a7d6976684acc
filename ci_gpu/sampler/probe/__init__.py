"""The code of a probe, the child process that calls one vendor's driver or tool.

The entry point is `main.main`. It opens a source and passes it to a `poller.Poller`, which runs the ticks.
"""
