"""What a job's report says. Each section is built once, as the blocks of `ci_gpu.report.blocks`.

The entry point is `all_sections.py`. To add a section, write a module with a function
`section(report, room)`, and list it there. `amounts` formats single figures for all sections.
"""
