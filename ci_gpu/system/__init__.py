"""What ci-gpu asks of the operating system: the clock, /proc, child processes and stderr."""
