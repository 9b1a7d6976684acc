"""The last passing runs of each job, and what has changed against them.

The way in depends on the question:

- `summary.against_file` compares a run with a baseline, and `summary.with_changes` puts that into its report.
- `add.add` adds runs to a baseline.
- `expectations.expectations` says what each test is likely to need in its next run.

`storage/` has the file and `comparing/` the comparison. The modules beside them describe a run to both:
`figures.py` declares each figure that is kept, and `history.py` groups runs into builds.
"""
