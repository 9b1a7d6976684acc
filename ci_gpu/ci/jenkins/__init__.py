"""Jenkins support. `identity.py` declares the system."""
