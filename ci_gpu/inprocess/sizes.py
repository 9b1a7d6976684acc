"""Parses sizes as people type them, in a setting or in a test's marker."""

from __future__ import annotations

import re

QUANTITY = r"\+?((?:\d{1,18}(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*)"  # a number and its unit
_LEAST_BARE_BYTES = 1 << 20
_PREFIXED_BYTES = {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}
_BYTES = {"": 1, "b": 1, "bytes": 1, **_PREFIXED_BYTES}


def size_bytes(text: str) -> int:
    """Parses a size such as "16GiB". Raises ValueError if the text is not a size.

    A number below 1 MiB needs a unit, because someone who types a bare 40 or 40000 does not mean bytes.
    """
    match = re.fullmatch(QUANTITY, text.strip().lower())
    if not match or match[2] not in _BYTES:
        raise ValueError("expected a size such as 16GiB, 16 GB or 512MiB")
    number, unit = match.groups()
    if not unit and 0 < float(number) < _LEAST_BARE_BYTES:
        raise ValueError("give a unit, as in 16GiB or 512MiB")
    return round(float(number) * int(_BYTES[unit]))
