"""Writes Markdown in which text from a job or a driver cannot act on a GitHub or Buildkite page."""

import re
from collections.abc import Sequence

from ci_gpu.model.plain_text import plain
from ci_gpu.report.names import shorten

_ACTIVE = re.compile(
    r"""
    [\\`*\[\]<>&|~$#!@]           # markup, and the sites' mathematics, references and mentions
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore, unless it is inside a word
    | :(?=\S)                     # an emoji, or the scheme of a bare link
    | (?<=www)\.                  # a bare link
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Backticks cannot hold a name that is empty, has a space at an end, or could close them or their cell.
_UNFIT_FOR_BACKTICKS = re.compile(r"[\\`<>&|]|\]\(|^\s|\s$|^$")
_NAMED_REFERENCES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def escape(text: str) -> str:
    """Replaces each character that Markdown or a site would act on with its HTML reference."""
    return _ACTIVE.sub(lambda match: _reference(match[0]), plain(text))


def code(name: str) -> str:
    """Sets a name as code. The sites look for mentions and emoji even in escaped text, but not in code."""
    name = shorten(name)
    return f"<code>{escape(name)}</code>" if _UNFIT_FOR_BACKTICKS.search(name) else f"`{name}`"


def sentence(text: str) -> str:
    """Escapes a sentence, and sets its names, which are in double quotes, as code."""
    parts = []
    for place, part in enumerate(text.split('"')):
        is_name = place % 2 == 1
        parts.append(code(part) if is_name else escape(part))
    return "".join(parts)


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Makes a table of cells that are escaped already: names on the left, and figures to the right."""
    if not rows:
        return ""
    alignments = [":--"] + ["--:"] * (len(titles) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, alignments, *rows))


def _reference(character: str) -> str:
    return _NAMED_REFERENCES.get(character, f"&#{ord(character)};")
