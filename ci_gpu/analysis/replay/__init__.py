"""Replays a recording's records, once and in order, into the trackers that analyse them.

The entry point is `summarizer.py`, which accumulates the totals in a `Tally`.
"""
