"""GitLab CI support. `identity.py` declares the system."""
