"""The types through which ci-gpu reports problems to the user."""

from collections.abc import Callable

Warn = Callable[[str], None]
"""A function that shows the user a warning. The message must be one line and contain no secrets."""


class UserError(Exception):
    """Bad input or a broken environment. The message names the cause and is shown without a traceback."""
