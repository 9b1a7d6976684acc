"""The sidecar process, which connects the sampler, the recording and the export for one run.

Commands use `client` to find, start, pause and stop a sidecar. Inside the sidecar, `session.Session` sets up
the run and `loop.EventLoop` drives it.
"""
