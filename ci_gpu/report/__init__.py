"""The Report, and the ways to show it.

`types.py` declares what it holds, `sections/` says it in words, and `formats/` draws those.
"""
