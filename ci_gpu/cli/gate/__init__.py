"""The commands that answer yes or no before or after a job. Each module that has a `main` is one."""
