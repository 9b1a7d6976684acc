"""Keeps names that came from a driver, a job or a file from acting on a terminal or a CI log."""

import json
import re

# GitHub's ##[, Azure's ##vso[ and TeamCity's ##teamcity[ act anywhere in a line.
_COMMAND = re.compile(r"(##[A-Za-z]*)\[")
# GitHub's other form, and the groups of Buildkite's log, act at its start.
_LEADING_COMMAND = re.compile(r"\A(\s*:(?=:)|-(?=-- )|\+(?=\+\+ )|~(?=~~ )|\^(?=\^\^ ))")


def plain(text: str) -> str:
    """One printable line that is neither an escape sequence nor a command to a CI system."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)
    return _LEADING_COMMAND.sub(r"\1 ", _COMMAND.sub(r"\1 [", text))


def plain_json(text: str) -> str:
    """The same JSON, with no command in any of its strings."""
    return _COMMAND.sub(r"\1\\u005b", text)


def json_text(document: object, indent: int | None = 2) -> str:
    return plain_json(json.dumps(document, indent=indent))
