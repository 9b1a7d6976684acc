"""Buildkite. `identity.py` declares it, and `hooks.py` has the commands behind buildkite-hooks/."""
