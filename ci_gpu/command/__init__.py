"""The framework for all commands, both user commands (`cli/`) and CI hooks (`ci/`).

The entry point is the decorator `definition.command`, which turns a function that takes an
`invocation.Invocation` into a command.
"""
