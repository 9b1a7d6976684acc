"""Stores the last passing runs of each job, and compares new runs with them.

The entry point depends on the task:

- `summary.against_file` compares a run with a baseline. `summary.with_changes` adds the result to its report.
- `add.add` adds runs to a baseline.
- `expectations.expectations` predicts each test's memory and time in its next run.

`storage/` reads and writes the file, and `comparing/` implements the comparison. Both use the same model of a
run: `figures.py` declares each stored figure, and `history.py` groups runs into builds.
"""
