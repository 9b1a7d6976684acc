"""Printing code that several commands share: a gate's answer, a device's state and a page of tables."""
