"""The Report and its output formats.

`types/` declares the Report's fields, `sections/` turns them into text, and `formats/` renders that text.
"""
