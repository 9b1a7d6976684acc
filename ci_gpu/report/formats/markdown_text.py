"""Escapes text from a job or a driver, so that GitHub and Buildkite never interpret it as markup."""

import re
from collections.abc import Sequence

from ci_gpu.model.phrasing import WHOLE_NAME_CHARACTERS, shorten, split_at_names
from ci_gpu.model.plain_text import plain

_SPECIAL_CHARACTER = re.compile(
    r"""
    [\\`*\[\]<>&|~$#!@]           # markup, and the sites' mathematics, references and mentions
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore, unless it is inside a word
    | :(?=\S)                     # an emoji, or the scheme of a bare link
    | (?<=www)\.                  # a bare link
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Backticks cannot wrap a name that is empty, starts or ends with a space, or could end the code span or the
# table cell.
_UNFIT_FOR_BACKTICKS = re.compile(r"[\\`<>&|]|\]\(|^\s|\s$|^$")
_NAMED_REFERENCES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def escape(text: str) -> str:
    """Replaces each character that Markdown or a CI site would interpret with an HTML character reference."""
    return _SPECIAL_CHARACTER.sub(lambda match: _reference(match[0]), plain(text))


def code(name: str, most: int = WHOLE_NAME_CHARACTERS) -> str:
    """Formats a name as code. CI sites expand mentions and emoji even in escaped text, but not in code."""
    name = shorten(name, most)
    return f"<code>{escape(name)}</code>" if _UNFIT_FOR_BACKTICKS.search(name) else f"`{name}`"


def sentence(text: str, most: int = WHOLE_NAME_CHARACTERS) -> str:
    """Escapes a sentence, and formats its quoted names as code, each of at most `most` characters."""
    parts = []
    for index, part in enumerate(split_at_names(text)):
        is_name = index % 2 == 1
        parts.append(code(part[1:-1], most) if is_name else escape(part))
    return "".join(parts)


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Builds a table from escaped cells. The first column is left-aligned, and the rest right-aligned."""
    if not rows:
        return ""
    alignments = [":--"] + ["--:"] * (len(titles) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, alignments, *rows))


def _reference(character: str) -> str:
    return _NAMED_REFERENCES.get(character, f"&#{ord(character)};")
