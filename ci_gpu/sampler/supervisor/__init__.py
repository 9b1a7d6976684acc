"""The code that runs in the sidecar, to start the probes, monitor them and record what they send.

The entry points are `sampler.Sampler` for a whole run, and `snapshot.SnapshotReader` for a single snapshot.
Both have one `probe_supervisor.ProbeSupervisor` per vendor, which owns that vendor's probe processes.
"""
