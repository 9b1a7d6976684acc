"""When the devices were idle, and why."""
