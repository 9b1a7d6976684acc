"""The sidecar process, which joins the sampler, the recording and the export for one run.

The way in for commands is `client`, which finds, starts, pauses and stops a sidecar. Inside the sidecar,
`session.Session` sets up the run and `loop.EventLoop` drives it.
"""
