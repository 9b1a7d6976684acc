"""Replays a recording's records, once and in order, to the trackers that answer each question.

`summarizer.py` is the way in. It leaves the totals in a `Tally`.
"""
