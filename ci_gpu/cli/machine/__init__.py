"""The commands that look at this machine now. Each module that has a `main` is one."""
