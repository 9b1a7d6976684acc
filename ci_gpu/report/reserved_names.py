"""Names that stand in a comparison for something other than a job, a test or a fixture of the user's."""

KEPT_BY_JOB = "(kept memory)"  # as the job's name: all that one of its processes keeps
IMPORTS = "(imports)"  # as a fixture's name: what importing the tests keeps
OTHER_TESTS = "(other tests)"  # as a fixture's name: what the tests keep that failed, or ran more than once
