"""Reports the exception that ends a process. The start-up hook imports this module only if there is one."""

from __future__ import annotations

from .failures import describe_error
from .ranks import current_rank
from .sender import Sender


def send_last_error(inbox: str, error: BaseException) -> None:
    """Sends the kind and the numbers of the exception, but never its text."""
    fields = {"rank": current_rank(), **describe_error(error)}
    sender = Sender(inbox)
    sender.send("failure", "", sender.identity(), seen_in="exit", **fields)
