"""Starts a test only when its need fits on the devices. docs/pack.md has the rules."""
