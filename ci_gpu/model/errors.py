"""How ci-gpu tells its user that something is wrong."""

from collections.abc import Callable

Warn = Callable[[str], None]
"""Gives the user one warning, in one line that holds no secret."""


class UserError(Exception):
    """Bad input or a broken environment. The message names the cause and is shown without a traceback."""
