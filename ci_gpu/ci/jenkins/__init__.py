"""Jenkins. `identity.py` declares it."""
