"""Each setting, deadline and threshold, declared once.

The way in is `declarations.resolve_settings`. `timeouts` and `thresholds` hold the numbers that no user sets.
"""
