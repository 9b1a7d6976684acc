"""Buildkite support. `identity.py` declares the system, and `hooks/` has the commands of buildkite-hooks/."""
