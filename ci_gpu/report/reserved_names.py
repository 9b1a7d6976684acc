"""Placeholder names that a comparison uses for entries that are not real jobs, tests or fixtures."""

KEPT_BY_JOB = "(kept memory)"  # used as a job name, for all the memory that one of the job's processes keeps
OTHER_TESTS = "(other tests)"  # used as a fixture name, for the memory kept by failed or repeated tests
