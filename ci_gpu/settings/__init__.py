"""Each setting, deadline and threshold, declared once."""
