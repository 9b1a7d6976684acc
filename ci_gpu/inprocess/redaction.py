"""Replaces the values of a job's secret variables in text that comes from the job.

A value becomes its variable's name, as in `test_download[${HF_TOKEN}]`. So a test keeps its id when the
secret is changed, and two tests with different secrets stay apart.
"""

from __future__ import annotations

import json
import re
from fnmatch import fnmatchcase
from typing import Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

_LEAST_CHARACTERS = 6  # a shorter value, such as "true" or "4096", would be replaced all over the text
_LEAST_LINE_CHARACTERS = 16  # for one line of a longer secret, such as a key file

# Whole words, so that TOKENIZERS_PARALLELISM is none.
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY|WEBHOOK|CONNECTION_STRING)\d*(_|$)"
    r"|(^|_)JWT(_|$)"
    r"|(^|_)(API|ACCESS|PRIVATE|SSH)_KEYS?(_|$)"
    r"|(^|_)(KEY|PAT|PASS|AUTH|AUTHORIZATION|COOKIE|CREDS|DSN|HEADERS|PSW)\d*$|_PWD$"
)
# These say where a secret is, or use the word for something else.
_HARMLESS_NAME = re.compile(r".*(_(FILE|PATH|DIR|NAME|TYPE)|(STEP|GROUP|CACHE|JOB|PROJECT|PUBLIC|SORT)_KEY)")
# GitHub's, GitLab's, Hugging Face's and Slack's tokens show what they are, whatever their variable's name.
_TOKEN = re.compile(r"\b(?:gh[oprsu]_|github_pat_|glpat-|hf_(?=[A-Za-z]{30})|xox[abps]-)[\w-]{20,}")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^@\s]+)@")
_HEADER_VALUE = re.compile(r"=\s*(?:(?:Bearer|Basic)\s+)?([^,]+)", re.IGNORECASE)
_NOT_IN_A_NAME = re.compile(r"\W")


class Redactor:
    """Knows the secrets of the environments that it has been shown."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._names: dict[str, str] = {}  # by each way to write a secret
        self._pattern: re.Pattern[str] | None = None
        self.learn(environ)

    def learn(self, environ: Mapping[str, str]) -> None:
        """Adds the secrets of one more environment."""
        listed = environ.get("BUILDKITE_REDACTED_VARS", "").replace(",", " ").split()
        for name, value in sorted(environ.items()):
            is_listed = any(fnmatchcase(name, pattern) for pattern in listed)
            for secret in _secrets_in(value, is_secret=is_listed or is_secret_name(name), name=name):
                for spelling in _spellings(secret):
                    self._names.setdefault(spelling, name)
        if self._names:
            longest_first = sorted(self._names, key=len, reverse=True)
            # A name that stands for a value is matched too, so that a second pass leaves it alone.
            placeholders = [_placeholder(name) for name in set(self._names.values())]
            self._pattern = re.compile("|".join(map(re.escape, placeholders + longest_first)))

    def redact(self, text: str) -> str:
        """The text without any of the secrets. Call it before the text is cut or encoded."""
        if self._pattern is None:
            return text
        return self._pattern.sub(self._replacement, text)

    def _replacement(self, found: re.Match[str]) -> str:
        name = self._names.get(found[0])
        return found[0] if name is None else _placeholder(name)


def is_secret_name(name: str) -> bool:
    """Whether a variable or an attribute of this name holds a secret."""
    words = _NOT_IN_A_NAME.sub("_", name.upper())
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.fullmatch(words)


def _placeholder(name: str) -> str:
    return "${" + name + "}"


def _secrets_in(value: str, *, is_secret: bool, name: str) -> list[str]:
    secrets = _TOKEN.findall(value)
    for password in _URL_PASSWORD.findall(value):
        secrets += [password, unquote(password)]
    if is_secret:
        secrets.append(value)
        secrets += [line for line in value.splitlines() if len(line.strip()) >= _LEAST_LINE_CHARACTERS]
    if name.endswith("_HEADERS"):
        secrets += _HEADER_VALUE.findall(unquote(value))
    stripped = (secret.strip() for secret in secrets)
    return [secret for secret in stripped if len(secret) >= _LEAST_CHARACTERS]


def _spellings(secret: str) -> Iterator[str]:
    """As it is, and as a test's id, a repr, JSON or an address would have it."""
    raw = secret.encode(errors="replace")
    for text in (secret, repr(secret)[1:-1], repr(raw)[2:-1], json.dumps(secret)[1:-1]):
        yield text
        yield text.encode("unicode_escape").decode()  # pytest escapes an id like this
    yield quote(raw, safe="")
    yield quote(raw)
    yield quote_plus(raw)
