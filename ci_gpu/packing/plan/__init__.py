"""Divides a baseline's tests by the size of GPU that they need, or into shards.

The way in is `groups.make_plan`.
"""
