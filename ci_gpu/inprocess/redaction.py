"""Replaces the values of a job's secret variables in text that comes from the job.

A value becomes its variable's name, as in `test_download[${HF_TOKEN}]`. So a test keeps its id when the
secret is changed, and two tests with different secrets stay apart.

A secret can be an ordinary word, as with `POSTGRES_PASSWORD=postgres`. The name `test_postgres.py` does not
come from that variable, and to replace the word there would give the password away.
"""

from __future__ import annotations

import json
import re
from typing import Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

from .secret_values import LEAST_CHARACTERS, SecretFinder

# pytest puts parameters in brackets. `parameterized` and `ddt` put them in the name, after a number.
_START_OF_PARAMETERS = re.compile(r"\[|_\d+_(?=[^:/.\[]*(?:::|\[|$))")


class Redactor:
    """Knows the secrets of the environments that it has been shown."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._placeholders: dict[str, str] = {}  # by each way to write a secret
        self._never_names: set[str] = set()  # those of them that no name holds by chance
        self._pattern: re.Pattern[str] | None = None
        self.learn(environ)

    def learn(self, environ: Mapping[str, str]) -> None:
        """Adds the secrets of one more environment."""
        secrets = list(SecretFinder(environ).secrets())
        # A variable that is just the secret names it better than one that has it somewhere inside.
        secrets.sort(key=lambda secret: secret.value != environ.get(secret.origin, "").strip())
        numbers_by_origin: dict[str, dict[str, int]] = {}
        for secret in secrets:
            numbers = numbers_by_origin.setdefault(secret.origin, {})
            number = numbers.setdefault(secret.value, len(numbers) + 1)
            name = secret.origin if number == 1 else f"{secret.origin}#{number}"
            for spelling in _spellings(secret.value):
                self._placeholders.setdefault(spelling, placeholder(name))
                if not secret.may_be_a_name:
                    self._never_names.add(spelling)
        if self._placeholders:
            # A placeholder is matched too, so that a second pass leaves it alone.
            texts = {*self._placeholders, *self._placeholders.values()}
            self._pattern = re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))

    def redact(self, text: str) -> str:
        """The text without any of the secrets. Call it before the text is cut or encoded."""
        return self._redact(text, name_length=0)

    def redact_name(self, name: str) -> str:
        """For a name that is written in the source or in the CI's configuration. Ordinary words stay."""
        return self._redact(name, name_length=len(name))

    def redact_test_id(self, test_id: str) -> str:
        """The file, class and function count as a name, and the parameters as any other text."""
        if self._pattern is None or not self._pattern.search(test_id):
            return test_id
        parameters = _START_OF_PARAMETERS.search(test_id)
        return self._redact(test_id, name_length=parameters.start() if parameters else len(test_id))

    def _redact(self, text: str, name_length: int) -> str:
        def replacement(found: re.Match[str]) -> str:
            if found.end() <= name_length and found[0] not in self._never_names:
                return found[0]
            return self._placeholders.get(found[0], found[0])

        return self._pattern.sub(replacement, text) if self._pattern else text


def placeholder(name: str) -> str:
    """What stands for the value of a variable or a field."""
    return "${" + name + "}"


def _spellings(secret: str) -> Iterator[str]:
    """As it is, and as a test's id, a repr, JSON or an address would have it."""
    decoded = unquote(secret)
    for value in (secret, decoded) if len(decoded) >= LEAST_CHARACTERS else (secret,):
        raw = value.encode(errors="replace")
        for text in (value, repr(value)[1:-1], repr(raw)[2:-1], json.dumps(value)[1:-1]):
            yield text
            yield text.encode("unicode_escape").decode()  # pytest escapes an id like this
        yield quote(raw, safe="")
        yield quote(raw)
        yield quote_plus(raw)
