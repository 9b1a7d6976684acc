"""Replays a recording's records, once and in order, to the trackers that answer each question."""
