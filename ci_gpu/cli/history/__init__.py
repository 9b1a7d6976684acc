"""The commands that work on several runs, jobs or builds. Each module has one, as its `main`."""
