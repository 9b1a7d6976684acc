"""What memory each test took. `estimate.py` has the formula, and `attribution.py` is the way in."""
