"""The commands behind the Buildkite plugin, which the shell scripts in buildkite-hooks/hooks/ run.

`start` is for pre-command, and `stop` for post-command and pre-exit. `token` is for vLLM's containers.
"""
