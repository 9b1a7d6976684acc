"""The parts of packing that run in ci-gpu's own processes, and are not copied into the job.

Each process has its way in: the sampler has `publisher`, `ci-gpu test` has `command`, and a report has
`savings`.
"""
