"""Analyses a recording. The entry point is `build_report.py`.

`replay/` feeds the records, in order, to the packages that measure: `devices/`, `host/`, `idle/` and
`test_memory/`. `build_report.py` assembles the Report from their totals, then asks `verdict/` why the job
failed and `findings/` what to act on. The verdict and the findings also use evidence that is not part of the
Report, which `observations.py` defines.
"""
