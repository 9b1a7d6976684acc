"""How a report is drawn, in a module for each format.

The ways in are `terminal`, `markdown`, `html`, `json_report` and `csv_report`. What they say comes from
`ci_gpu.report.sections`.
"""
