"""The commands that show or send a finished recording. Each module's `main` is a command."""
