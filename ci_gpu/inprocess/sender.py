"""Sends messages that have a name and fields of any type to the sampler."""

from __future__ import annotations

from .mailbox import Mailbox
from .real import encode_json, encode_text


class Sender(Mailbox):
    """A `Mailbox` that encodes its messages' fields as JSON."""

    def send(self, kind: str, name: str, process: str | None, **fields: object) -> None:
        """Sends one message. Raises OSError if it cannot be written."""
        members = "," + encode_json(fields)[1:-1] if fields else ""
        self.send_encoded(kind, name, process, members)

    def send_encoded(self, kind: str, name: str, process: str | None, members: str = "") -> None:
        """Sends one message whose extra fields are already encoded as JSON members, each after a comma."""
        self.post(kind, process, f',"name":{encode_text(name)}{members}')
