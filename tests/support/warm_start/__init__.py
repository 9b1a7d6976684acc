"""Starts Pythons as copies of a process that has done their imports, which are most of their CPU time.

A copy is a real child of the process that asks for it. It has its own pid, streams, directory, signals and
exit status, and /proc shows its own command line and variables. These are copies:

- A command of `Program.start`, where `can_start_warm` allows it.
- That command's sidecar and probes.
- With the fixture `warm_pytest`, the `python -m pytest` that it or `Program.start_alone` runs, and that
  pytest's workers.

Whatever a shell, a CI system's hook or a job starts is a new Python, as are its own children.

A copy cannot show what a program imports, how it starts, or how much memory it takes. A test of that uses the
fixture `cold`. With `--cold-starts`, `--long`, `--torch` or `--integration`, no test makes a copy.

The way in is `client.py`. `server.py` makes the commands, and `children.py` makes their children.
"""
