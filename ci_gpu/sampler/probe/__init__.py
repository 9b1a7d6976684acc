"""What runs in a probe, the child process that calls a vendor's code."""
