"""The commands that record a job, or steer its sampler. Each module that has a `main` is one."""
