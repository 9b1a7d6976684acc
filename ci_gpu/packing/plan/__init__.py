"""Divides a baseline's tests by the size of GPU that they need, or into shards.

The entry point is `groups.make_plan`.
"""
