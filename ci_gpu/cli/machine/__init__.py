"""The commands that inspect this machine's current state. Each module with a `main` is a command."""
