"""GitLab CI. `identity.py` declares it."""
