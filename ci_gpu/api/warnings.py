"""How the API warns, and how it refuses bad input."""

import logging

from ci_gpu.api.values import Error
from ci_gpu.model.plain_text import plain


def warn(message: str) -> None:
    """Warns through the logger `ci_gpu`. A program may have turned Python's own warnings into exceptions."""
    logging.getLogger("ci_gpu").warning("ci-gpu: %s", plain(message))


def refuse(message: str) -> None:
    """Raises the public `Error`. It takes the place of `warn` where bad input must not be passed over."""
    raise Error(message)
