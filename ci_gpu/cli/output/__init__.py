"""What several commands print: a gate's answer, a device's state, and a page of tables."""
