"""The commands that answer yes or no before or after a job. Each module with a `main` is a command."""
