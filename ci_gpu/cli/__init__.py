"""The `ci-gpu` command. The way in is `main.py`.

There is a folder for each group of commands in `ci-gpu --help`, with a module for each command. `output/` has
what several groups print.
"""
