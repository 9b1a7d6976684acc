"""The `ci-gpu` command line. The entry point is `main.py`.

Each group of commands in `ci-gpu --help` has a folder, with one module per command. `output/` holds the
printing code that several groups share.
"""
