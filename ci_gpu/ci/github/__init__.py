"""GitHub Actions. `identity.py` declares it, and `hooks.py` has the commands behind github-action/."""
