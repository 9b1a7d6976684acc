"""Works out the results of a recording. `build_report.py` is the way in.

`replay/` feeds the records, in order, to the folders that measure: `devices/`, `host/`, `idle/` and
`test_memory/`. From their totals `build_report.py` assembles the Report, and asks `verdict/` why the job
failed and `findings/` what to act on. Those two also get the `observations.py` that are no results.
"""
