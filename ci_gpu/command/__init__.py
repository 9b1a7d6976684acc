"""What every command is made of, be it a user's (`cli/`) or a CI system's hook (`ci/`).

The way in is `definition.command`, which turns a function of an `invocation.Invocation` into a command.
"""
