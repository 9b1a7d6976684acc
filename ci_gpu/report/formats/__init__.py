"""Writes a report, with one module per output format.

The entry points are `terminal`, `markdown`, `html`, `json_report` and `csv_report`. The first three draw the
blocks that `ci_gpu.report.sections` builds. `text_blocks.as_text`, `markdown.as_markdown` and `html.as_html`
draw any other page of blocks.
"""
