"""Renders a report, with one module per output format.

The entry points are `terminal`, `markdown`, `html`, `json_report` and `csv_report`. The text of the
human-readable formats comes from `ci_gpu.report.sections`.
"""
