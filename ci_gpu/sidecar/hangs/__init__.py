"""Catches a hang while it lasts: takes the job's stacks, records them, and says at once where the job waits.

The way in is `watcher.HangWatcher`. All other modules run on its thread, and are imported there.
"""
