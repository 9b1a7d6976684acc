"""Buildkite. `identity.py` declares it, and `hooks/` has the commands behind buildkite-hooks/."""
