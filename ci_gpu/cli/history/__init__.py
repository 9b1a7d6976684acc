"""The commands that work on several runs, jobs or builds. Each module's `main` is a command."""
