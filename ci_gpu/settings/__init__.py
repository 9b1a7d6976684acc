"""Declares every setting, deadline and threshold.

`declarations` lists the settings, and `given.resolve_settings` reads them. `timeouts` and `thresholds` hold
the values that users cannot configure.
"""
