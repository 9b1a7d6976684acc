"""Builds the name under which a test is recorded, and the key that identifies it from run to run."""

from __future__ import annotations

import os
import re
from binascii import crc32
from contextlib import suppress

from .mailbox import read_bytes
from .redaction import Redactor
from .url_escapes import url_functions

MAX_ID_CHARACTERS = 2000
NO_ADDRESS = "0x..."
_ADDRESS = re.compile(
    r"""(?<=\bat[ ])0x[0-9a-fA-F]{6,16}\b  # <Config object at 0x7f3a2c1d0e50>
    | (?<![0-9a-zA-Z])0x[0-9a-f]{12}\b  # a pointer by itself
    | (?<=\bid=')[0-9]{9,20}(?='>)  # <Mock id='139887531232848'>""",
    re.VERBOSE,
)


class Namer:
    """Turns the ids that a runner gives its tests into the names that ci-gpu records."""

    def __init__(self) -> None:
        url_functions()  # Loads `urllib` now, since a test may later mock an import.
        self._redactor = Redactor(_initial_environment())
        self.learn_secrets()

    def learn_secrets(self) -> None:
        """Scans the environment for secrets again, since a test module may have loaded a `.env` file."""
        self._redactor.learn(dict(os.environ))

    def name(self, test_id: str) -> str:
        """Returns the test's id with secrets redacted, and truncated if it is too long."""
        return _truncated(self._redactor.redact_test_id(test_id))


def stable_key(name: str) -> str:
    """Returns the part of a test's name that is the same in every run, without addresses or xdist's group."""
    return without_addresses(_without_group(name))


def without_addresses(name: str) -> str:
    """Replaces each object address in a name with a placeholder, since addresses differ from run to run."""
    may_have_address = "0x" in name or "id='" in name  # This check is much faster than the regex.
    return _ADDRESS.sub(NO_ADDRESS, name) if may_have_address else name


def _initial_environment() -> dict[str, str]:
    """The variables with which this process was started, though it may have removed some since."""
    with suppress(OSError):
        entries = read_bytes("/proc/self/environ").decode(errors="surrogateescape").split("\0")
        return dict(entry.partition("=")[::2] for entry in entries)
    return {}


def _truncated(test_id: str) -> str:
    """Truncates a long id, and appends a checksum so that ids with the same beginning stay distinct."""
    if len(test_id) <= MAX_ID_CHARACTERS:
        return test_id
    ending = f"...{crc32(without_addresses(test_id).encode(errors='replace')):08x}"
    return test_id[: MAX_ID_CHARACTERS - len(ending)] + ending


def _without_group(test_id: str) -> str:
    """Removes the `@group` that xdist before 3.9 appends to an id under `--dist loadgroup`."""
    at = test_id.rfind("@")
    has_group = "::" in test_id and at > max(test_id.rfind("]"), test_id.rfind("::"))
    return test_id[:at] if has_group else test_id
