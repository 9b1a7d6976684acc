"""Gives `urllib`'s functions for the escapes in URLs, which only a secret with special characters needs.

Importing `urllib.parse` is a twentieth of a command's start, so it waits for the first such secret. Inside a
job, `ids.py` loads it at once instead, before any test can mock an import or these functions.
"""

from functools import lru_cache
from types import SimpleNamespace


@lru_cache(maxsize=None)
def url_functions() -> SimpleNamespace:
    """Returns `quote`, `quote_plus` and `unquote`, as they were at the first call."""
    from urllib.parse import quote, quote_plus, unquote

    return SimpleNamespace(quote=quote, quote_plus=quote_plus, unquote=unquote)


def unquoted(text: str) -> str:
    """Decodes the escapes in a part of a URL."""
    return str(url_functions().unquote(text)) if "%" in text else text


def quoted_forms(raw: bytes) -> "list[str]":
    """Returns the ways in which a URL may hold a value: as a segment, as a path, and in a query."""
    functions = url_functions()
    return [functions.quote(raw, safe=""), functions.quote(raw), functions.quote_plus(raw)]
