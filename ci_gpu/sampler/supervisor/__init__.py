"""The code that runs in the sidecar, to start the probes, watch them and record what they send.

The ways in are `sampler.Sampler` for a whole run, and `snapshot.SnapshotReader` for a single look. Both
have one `probe_supervisor.ProbeSupervisor` for each vendor, which owns that vendor's `probe_process`es.
"""
