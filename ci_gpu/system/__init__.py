"""Wrappers around the operating system: the clock, /proc, child processes and stderr.

The modules are independent of each other. Import the one that you need.
"""
