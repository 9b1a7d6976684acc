"""Decides which values of a job's variables, and which parts of them, are secret."""

from __future__ import annotations

import json
import re
from fnmatch import fnmatchcase
from typing import Iterator, Mapping, NamedTuple
from urllib.parse import unquote

SECRET_LIST_VARIABLE = "BUILDKITE_REDACTED_VARS"
PUBLIC_LIST_VARIABLE = "CI_GPU_PUBLIC_VARS"
LEAST_CHARACTERS = 6  # a shorter value, such as "true" or "4096", would be replaced all over the text
_LEAST_PIECE_CHARACTERS = 16  # for one line of a key file, or one entry of a list
_MOST_WORD_CHARACTERS = 20
_MOST_RUNS_IN_A_WORD = 4  # of letters or of digits, as in "8x7b"

# Whole words, so that TOKENIZERS_PARALLELISM is none.
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY|WEBHOOK|CONNECTION_STRING)\d*(_|$)"
    r"|(^|_)JWT(_|$)"
    r"|(^|_)(API|ACCESS|PRIVATE|SSH|SIGNING|ENCRYPTION|LICEN[CS]E|MASTER|DEPLOY)_KEYS?\d*(_|$)"
    r"|_(PAT|PASS|PWD?|PSW|CREDS|DSN)\d*(_|$)"
    r"|(^|_)(PAT|PASS|PW|PSW|CREDS|DSN|AUTH|AUTHORIZATION|COOKIE|HEADERS)\d*$"
)
_KEY_NAME = re.compile(r"(^|_)KEY\d*$|_KEY\d*_")  # it may open a lock, or pick an entry of a table
# These mostly mean something else, as in PASS_RATE, AUTH_MODE or MODEL_KEY.
_DOUBTFUL_NAME = re.compile(r"(^|_)(KEYS?|PAT|PASS|PW|CREDS|DSN|AUTH|COOKIE)\d*(_|$)|(^|_)(SIG|SIGNATURE)$")
_LOOKUP_KEY_NAME = re.compile(r"(^|_)(MODEL|DATASET|CONFIG)_KEY\d*(_|$)")
_CHOOSING_FIELDS = ("pass", "auth")  # as in `pass: backward` or `auth: kerberos`
# These say where a secret is, or use the word for something else.
_HARMLESS_NAME = re.compile(
    r"(^|_)(FILE|PATH|DIR|SOCK|NAME|TYPE)$|(STEP|GROUP|CACHE|JOB|PROJECT|PUBLIC|SORT)_KEY$"
)
# These services' tokens show what they are, whatever their variable's name.
_TOKEN = re.compile(
    r"\b(?:gh[oprsu]_|github_pat_|glpat-|hf_(?=[A-Za-z]{30})|xox[abps]-"
    r"|sk-(?:proj-|svcacct-|admin-|ant-|(?=[A-Za-z0-9]{32}))|nvapi-)[\w-]{20,}"
)
_URL_LOGIN = re.compile(r"(?i)(https?)?://([^/:@\s]*)(?::([^@\s]*))?@")
_URL_PARAMETER = re.compile(r"[?&#;]([\w.-]+)=([^\s&#;\"']+)")
_HEADER_VALUE = re.compile(r"=\s*(?:(?:Bearer|Basic)\s+)?([^,]+)", re.IGNORECASE)
_WORD_BREAK = re.compile(r"\W|(?<=[a-z])(?=[A-Z])")
_PLAIN_WORDS = re.compile(r"[A-Z]?[a-z_-]+")
_VARIABLE_NAME = re.compile(r"[A-Z]+(_[A-Z0-9]+)+")
_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


class Secret(NamedTuple):
    """A secret, and where it was found."""

    value: str
    origin: str  # a variable's name, followed by those of the fields if it holds JSON
    may_be_a_name: bool  # it is so ordinary that a file, a function or a job can have it in its name


class SecretFinder:
    """Judges values by their names and their form, and by the user's two lists of variables."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._secret_patterns = _patterns(environ.get(SECRET_LIST_VARIABLE, ""))
        self._public_patterns = _patterns(environ.get(PUBLIC_LIST_VARIABLE, ""))

    def secrets(self) -> Iterator[Secret]:
        """Yields all secrets that the variables hold, each variable's in a fixed order."""
        for name, value in sorted(self._environ.items()):
            if not _is_listed(name, self._public_patterns):
                for secret in self._in_variable(name, value.strip()):
                    if len(secret.value) >= LEAST_CHARACTERS:
                        yield secret

    def is_secret(self, name: str, value: str) -> bool:
        """Whether the whole value of a variable, a field or an attribute of this name is secret."""
        if _is_listed(name, self._public_patterns):
            return False
        if _is_listed(name, self._secret_patterns):
            return True
        words = _words(name)
        if _HARMLESS_NAME.search(words):
            return False
        if _SECRET_NAME.search(words):
            return True
        if _KEY_NAME.search(words) and not _LOOKUP_KEY_NAME.search(words):
            return True
        return bool(_DOUBTFUL_NAME.search(words)) and not _reads_as_a_name(value)

    def is_secret_field(self, name: str, value: str) -> bool:
        """Whether a field of JSON, such as a matrix, is secret. Many only choose between things."""
        if len(value) < LEAST_CHARACTERS or not self.is_secret(name, value):
            return False
        if _VARIABLE_NAME.fullmatch(value) and self.is_secret(value, ""):
            return False  # as for `secrets[matrix.token]`
        if name.lower() in _CHOOSING_FIELDS:
            return not _password(value, name).may_be_a_name
        return self._surely_names_a_secret(name) or not _reads_as_a_name(value)

    def _in_variable(self, name: str, value: str) -> Iterator[Secret]:
        is_secret = self.is_secret(name, value)
        if is_secret:
            yield self._whole(name, value, origin=name)
        fields = _json_fields(value)
        for origin, field, text in fields:
            if self.is_secret_field(field, text):
                yield self._whole(field, text, origin=name + origin)
                yield from _pieces(text, name + origin)
            elif is_secret and not _HARMLESS_NAME.search(_words(field)):
                yield Secret(text, name + origin, _reads_as_a_name(text))
            yield from self._embedded(text, name + origin)
        if fields:
            return
        if is_secret:
            yield from _pieces(value, name)
        if name.endswith("_HEADERS"):
            for text in _HEADER_VALUE.findall(unquote(value)):
                yield _password(text.strip(), name)
        yield from self._embedded(value, name)

    def _whole(self, name: str, value: str, *, origin: str) -> Secret:
        if self._surely_names_a_secret(name):
            return _password(value, origin)
        return Secret(value, origin, _reads_as_a_name(value))

    def _surely_names_a_secret(self, name: str) -> bool:
        return bool(_SECRET_NAME.search(_words(name))) or _is_listed(name, self._secret_patterns)

    def _embedded(self, text: str, origin: str) -> Iterator[Secret]:
        """The secrets that show by their form, or by their place in an address."""
        for token in _TOKEN.findall(text):
            yield Secret(token, origin, may_be_a_name=False)
        if "://" not in text:
            return
        for web_scheme, user, password in _URL_LOGIN.findall(text):
            yield _password(password, origin)
            is_name = _reads_as_a_name(unquote(user))
            if not is_name or (web_scheme and password in ("", "x-oauth-basic")):
                yield Secret(user, origin, is_name)
        for name, value in _URL_PARAMETER.findall(text):
            if self.is_secret(name, value):
                yield self._whole(name, value, origin=origin)


def _patterns(text: str) -> list[str]:
    return text.upper().replace(",", " ").split()


def _is_listed(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name.upper(), pattern) for pattern in patterns)


def _words(name: str) -> str:
    """`apiKey`, `api.key` and `API-KEY` all become `API_KEY`."""
    return _WORD_BREAK.sub("_", name).upper()


def _password(value: str, origin: str) -> Secret:
    """A value that is surely secret. Only a plain word can also be part of a name."""
    is_word = len(value) <= _MOST_WORD_CHARACTERS and _PLAIN_WORDS.fullmatch(value)
    return Secret(value, origin, bool(is_word))


def _pieces(value: str, origin: str) -> Iterator[Secret]:
    """Yields the long lines or entries of a secret, each of which can turn up by itself."""
    for piece in re.split(r"[\r\n,]", value):
        if len(piece.strip()) >= _LEAST_PIECE_CHARACTERS:
            yield Secret(piece.strip(), origin, may_be_a_name=False)


def _reads_as_a_name(value: str) -> bool:
    """Whether it is short words and numbers, as in `meta-llama/Llama-3.1-8B`. A generated key is not."""
    words = re.split(r"[-_./:@ ]", value)
    for word in words:
        runs = _RUN.findall(word)
        if "".join(runs) != word or len(runs) > _MOST_RUNS_IN_A_WORD or len(word) >= _LEAST_PIECE_CHARACTERS:
            return False
    is_long_hex = len(value) >= _LEAST_PIECE_CHARACTERS and not re.search("[g-zG-Z]", value)
    return not is_long_hex


def _json_fields(value: str) -> list[tuple[str, str, str]]:
    """Each text in a JSON object or list: its path, such as `.auths.0`, its field's name, and itself."""
    if not value.startswith(("{", "[")):
        return []
    try:
        return list(_texts(json.loads(value, strict=False, parse_int=str), path="", field=""))
    except (ValueError, RecursionError):
        return []


def _texts(value: object, path: str, field: str) -> Iterator[tuple[str, str, str]]:
    if isinstance(value, str):
        yield path, field, value.strip()
    elif isinstance(value, list):
        for place, item in enumerate(value):
            yield from _texts(item, f"{path}.{place}", field)
    elif isinstance(value, dict):
        for place, (key, item) in enumerate(value.items()):
            shown = key if _reads_as_a_name(key) else place  # a key may be a token itself
            yield from _texts(item, f"{path}.{shown}", key)
