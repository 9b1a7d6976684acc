"""Sanitizes text from a driver, a job or a file, so that it cannot control a terminal or a CI log."""

import json
import re

# GitHub's ##[, Azure's ##vso[ and TeamCity's ##teamcity[ are treated as commands anywhere in a line.
_COMMAND = re.compile(r"(##[A-Za-z]*)\[")
# GitHub's ::command and Buildkite's group markers are treated as commands only at the start of a line.
_LEADING_COMMAND = re.compile(r"\A(\s*:(?=:)|-(?=-- )|\+(?=\+\+ )|~(?=~~ )|\^(?=\^\^ ))")


def plain(text: str) -> str:
    """Returns the text as one printable line, with escape sequences and CI log commands neutralized."""
    if not text.isprintable():
        text = "".join(map(_printable, text))
    if "##" not in text and text[:1].isalnum():  # the usual case, which saves both searches
        return text
    return _LEADING_COMMAND.sub(r"\1 ", _COMMAND.sub(r"\1 [", text))


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character.isspace() else "?"


def plain_json(text: str) -> str:
    """Returns equivalent JSON, escaped so that a CI system finds no log command in its strings."""
    if "##" not in text:  # the usual case, which saves the slower search
        return text
    return _COMMAND.sub(r"\1\\u005b", text)


def json_text(document: object, indent: int | None = 2) -> str:
    """Returns a document as JSON that is safe to print into a CI log."""
    return plain_json(json.dumps(document, indent=indent))
