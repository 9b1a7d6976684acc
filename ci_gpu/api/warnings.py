"""How the API warns, and how it refuses bad input."""

import logging

from ci_gpu.api.values import Error
from ci_gpu.model.plain_text import plain


def warn(message: str) -> None:
    """Through logging, since a program may have turned warnings into exceptions."""
    logging.getLogger("ci_gpu").warning("ci-gpu: %s", plain(message))


def refuse(message: str) -> None:
    raise Error(message)
