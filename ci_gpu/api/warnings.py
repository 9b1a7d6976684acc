"""The API's two ways to report a problem: logging a warning and raising `Error`."""

import logging

from ci_gpu.api.values import Error
from ci_gpu.model.plain_text import plain


def warn(message: str) -> None:
    """Logs a warning to the `ci_gpu` logger.

    The `warnings` module is avoided, because a program may have configured it to raise exceptions.
    """
    logging.getLogger("ci_gpu").warning("ci-gpu: %s", plain(message))


def refuse(message: str) -> None:
    """Raises the public `Error`. Pass this instead of `warn` where invalid input must not be ignored."""
    raise Error(message)
