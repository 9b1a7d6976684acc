"""Samples the job's devices, through one child process for each vendor.

That child, the probe, is the only place where a vendor's code runs, so it can be abandoned if a driver hangs.
`probe/` runs in the probe, `supervisor/` runs in the sidecar, and `protocol` and `heartbeat` connect the two.

The entry points are `supervisor.sampler.Sampler` for a whole run, and `supervisor.snapshot.SnapshotReader`
for a single snapshot.
"""
