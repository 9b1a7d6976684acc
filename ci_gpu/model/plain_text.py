"""Keeps names that came from a driver, a job or a file from acting on a terminal or a CI log."""

import json
import re

# GitHub's ##[, Azure's ##vso[ and TeamCity's ##teamcity[ act anywhere in a line.
_COMMAND = re.compile(r"(##[A-Za-z]*)\[")
# GitHub's other form, and the groups of Buildkite's log, act at its start.
_LEADING_COMMAND = re.compile(r"\A(\s*:(?=:)|-(?=-- )|\+(?=\+\+ )|~(?=~~ )|\^(?=\^\^ ))")


def plain(text: str) -> str:
    """Returns the text as one printable line that is no escape sequence and no command to a CI system."""
    if not text.isprintable():
        text = "".join(map(_printable, text))
    return _LEADING_COMMAND.sub(r"\1 ", _COMMAND.sub(r"\1 [", text))


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character.isspace() else "?"


def plain_json(text: str) -> str:
    """Returns the same JSON, escaped so that none of its strings is a command to a CI system."""
    return _COMMAND.sub(r"\1\\u005b", text)


def json_text(document: object, indent: int | None = 2) -> str:
    """Returns a document as JSON that is safe to print into a CI log."""
    return plain_json(json.dumps(document, indent=indent))
