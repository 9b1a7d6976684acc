"""The values that all stages pass along: records, metrics and units."""
