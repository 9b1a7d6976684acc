"""Declares every setting, deadline and threshold.

The entry point is `declarations.resolve_settings`. `timeouts` and `thresholds` hold the values that users
cannot configure.
"""
