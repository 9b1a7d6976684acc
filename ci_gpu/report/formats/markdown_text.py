"""Keeps text that came from a job or a driver from acting on a GitHub or Buildkite page."""

import re
from collections.abc import Sequence

from ci_gpu.model.plain_text import plain
from ci_gpu.report.names import shorten

# Markup, and what the sites add: mentions, references, emoji, mathematics and bare links.
_ACTIVE = re.compile(r"[\\`*\[\]<>&|~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_UNFIT_FOR_BACKTICKS = re.compile(r"[\\`<>&|]|\]\(|^\s|\s$|^$")


def escape(text: str) -> str:
    return _ACTIVE.sub(lambda match: _reference(match[0]), plain(text))


def _reference(character: str) -> str:
    return {"<": "&lt;", ">": "&gt;", "&": "&amp;"}.get(character) or f"&#{ord(character)};"


def code(name: str) -> str:
    """A name, as code: the sites look for mentions and emoji after they undo escapes, but not in code."""
    name = shorten(name)
    return f"<code>{escape(name)}</code>" if _UNFIT_FOR_BACKTICKS.search(name) else f"`{name}`"


def sentence(text: str) -> str:
    """Sets the names, which are in double quotes, as code."""
    return "".join(code(part) if place % 2 else escape(part) for place, part in enumerate(text.split('"')))


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = (":--", *["--:"] * (len(titles) - 1))
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, rule, *rows)) if rows else ""
