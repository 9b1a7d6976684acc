"""GitHub Actions. `identity.py` declares it, and `hooks/` has the commands behind github-action/."""
