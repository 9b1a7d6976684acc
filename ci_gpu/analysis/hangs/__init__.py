"""Decides whether a job hangs, and says where.

The way in is `detector.StallDetector`, which runs both in the sidecar and in a replay. `wording.py` turns a
stall's stacks into sentences.
"""
