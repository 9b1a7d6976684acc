"""Replaces the values of a job's secret variables in text that comes from the job.

A value becomes its variable's name, as in `test_download[${HF_TOKEN}]`. So a test keeps its id when the
secret is changed, and two tests with different secrets stay apart.

A secret can be an ordinary word, as with `POSTGRES_PASSWORD=postgres`. Such a word is left alone in names:
`test_postgres.py` does not come from the variable, and replacing the word there would reveal the password.
"""

from __future__ import annotations

import json
import re
from typing import Iterator, Mapping

from .secret_values import LEAST_CHARACTERS, SecretFinder
from .url_escapes import quoted_forms, unquoted

# pytest puts parameters in brackets. `parameterized` and `ddt` put them in the name, after a number.
_START_OF_PARAMETERS = re.compile(r"\[|_\d+_(?=[^:/.\[]*(?:::|\[|$))")


class Redactor:
    """Redacts the secrets of every environment passed to its constructor or to `learn`."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._placeholders: dict[str, str] = {}  # maps each encoded form of a secret to its placeholder
        # The encoded secrets that cannot occur in a name by chance, and so are redacted even there.
        self._redacted_in_names: set[str] = set()
        self._pattern: re.Pattern[str] | None = None
        self.learn(environ)

    def learn(self, environ: Mapping[str, str]) -> None:
        """Adds the secrets of one more environment."""
        secrets = list(SecretFinder(environ).secrets())
        # Sort variables whose whole value is the secret first, so that the placeholder is named after such a
        # variable instead of a variable that merely contains the secret.
        secrets.sort(key=lambda secret: secret.value != environ.get(secret.origin, "").strip())
        numbers_by_origin: dict[str, dict[str, int]] = {}
        for secret in secrets:
            numbers = numbers_by_origin.setdefault(secret.origin, {})
            number = numbers.setdefault(secret.value, len(numbers) + 1)
            name = secret.origin if number == 1 else f"{secret.origin}#{number}"
            for encoded in _encodings(secret.value):
                self._placeholders.setdefault(encoded, placeholder(name))
                if not secret.may_be_a_name:
                    self._redacted_in_names.add(encoded)
        if self._placeholders:
            # Match the placeholders too, so that redacting a text twice does not alter them.
            texts = {*self._placeholders, *self._placeholders.values()}
            self._pattern = re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))

    def redact(self, text: str) -> str:
        """Returns the text with all secrets replaced. Call it before truncating or encoding the text."""
        return self._redact(text, name_length=0)

    def redact_name(self, name: str) -> str:
        """Redacts a name from source code or CI configuration. Secrets that are ordinary words are kept."""
        return self._redact(name, name_length=len(name))

    def redact_test_id(self, test_id: str) -> str:
        """Redacts a test's file, class and function like a name, and its parameters like any other text."""
        if self._pattern is None or not self._pattern.search(test_id):
            return test_id
        parameters = _START_OF_PARAMETERS.search(test_id)
        return self._redact(test_id, name_length=parameters.start() if parameters else len(test_id))

    def _redact(self, text: str, name_length: int) -> str:
        """Redacts a text whose first `name_length` characters are a name, where ordinary words are kept."""

        def replacement(found: re.Match[str]) -> str:
            if found.end() <= name_length and found[0] not in self._redacted_in_names:
                return found[0]
            return self._placeholders.get(found[0], found[0])

        return self._pattern.sub(replacement, text) if self._pattern else text


def placeholder(name: str) -> str:
    """Returns the text that replaces the value of a variable or a field, such as `${HF_TOKEN}`."""
    return "${" + name + "}"


def _encodings(secret: str) -> Iterator[str]:
    """Yields the secret as it is, and as it would be escaped in a test id, a repr, JSON or a URL."""
    if _needs_no_escape(secret):  # the fast path for most tokens, which saves a command importing `urllib`
        yield secret
        return
    decoded = unquoted(secret)
    for value in (secret, decoded) if len(decoded) >= LEAST_CHARACTERS else (secret,):
        raw = value.encode(errors="replace")
        for text in (value, repr(value)[1:-1], repr(raw)[2:-1], json.dumps(value)[1:-1]):
            yield text
            yield text.encode("unicode_escape").decode()  # pytest escapes an id like this
        yield from quoted_forms(raw)


def _needs_no_escape(secret: str) -> bool:
    """Whether a secret has only ASCII letters, digits, `_` and `-`, which no encoding changes."""
    return secret.isascii() and secret.replace("_", "").replace("-", "").isalnum()
