"""The commands that show or send a finished recording. Each module has one, as its `main`."""
