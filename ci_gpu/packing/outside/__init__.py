"""The parts of packing that run in ci-gpu's own processes, and are not copied into the job.

The sampler uses `publisher`, `ci-gpu test` uses `command`, and building a report uses `savings`.
"""
