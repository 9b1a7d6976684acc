"""The commands that record a job or control its sampler. Each module with a `main` is a command."""
