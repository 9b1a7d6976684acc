"""GitHub Actions support. `identity.py` declares the system, and `hooks/` has the Action's commands."""
