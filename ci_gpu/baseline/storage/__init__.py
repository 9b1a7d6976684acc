"""How a baseline is kept on disk. The way in is `file.py`, with `read_baseline` and `changing`."""
