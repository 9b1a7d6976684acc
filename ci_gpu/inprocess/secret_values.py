"""Decides which values of a job's variables, and which parts of them, are secret."""

# Annotations are not postponed here: `NamedTuple` would compile them, which slows each command's start.
import json
import re
from fnmatch import fnmatchcase
from typing import Iterator, Mapping, NamedTuple

from .url_escapes import unquoted

SECRET_LIST_VARIABLE = "BUILDKITE_REDACTED_VARS"
PUBLIC_LIST_VARIABLE = "CI_GPU_PUBLIC_VARS"
LEAST_CHARACTERS = 6  # a shorter value, such as "true" or "4096", would be replaced all over the text
_MIN_PIECE_CHARACTERS = 16  # the shortest line of a key file, or entry of a list, that is redacted
_MAX_WORD_CHARACTERS = 20
_MAX_RUNS_IN_A_WORD = 4  # A run is a sequence of letters or a sequence of digits: "8x7b" has four.

# These patterns match whole words, so that TOKENIZERS_PARALLELISM is not taken for a secret.
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY|WEBHOOK|CONNECTION_STRING)\d*(_|$)"
    r"|(^|_)JWT(_|$)"
    r"|(^|_)(API|ACCESS|PRIVATE|SSH|SIGNING|ENCRYPTION|LICEN[CS]E|MASTER|DEPLOY)_KEYS?\d*(_|$)"
    r"|_(PAT|PASS|PWD?|PSW|CREDS|DSN)\d*(_|$)"
    r"|(^|_)(PAT|PASS|PW|PSW|CREDS|DSN|AUTH|AUTHORIZATION|COOKIE|HEADERS)\d*$"
)
_KEY_NAME = re.compile(r"(^|_)KEY\d*$|_KEY\d*_")  # A "key" may be a credential, or just a lookup key.
# These words usually do not mean a secret, as in PASS_RATE, AUTH_MODE or MODEL_KEY.
_AMBIGUOUS_NAME = re.compile(r"(^|_)(KEYS?|PAT|PASS|PW|CREDS|DSN|AUTH|COOKIE)\d*(_|$)|(^|_)(SIG|SIGNATURE)$")
_LOOKUP_KEY_NAME = re.compile(r"(^|_)(MODEL|DATASET|CONFIG)_KEY\d*(_|$)")
# These fields often select an option, as in `pass: backward` or `auth: kerberos`.
_OPTION_FIELDS = ("pass", "auth")
# These names hold a secret's location or type instead of its value, or use "key" in another sense.
_HARMLESS_NAME = re.compile(
    r"(^|_)(FILE|PATH|DIR|SOCK|NAME|TYPE)$|(STEP|GROUP|CACHE|JOB|PROJECT|PUBLIC|SORT)_KEY$"
)
# These services' tokens are recognized by their prefix, whatever the variable is called.
_TOKEN = re.compile(
    r"\b(?:gh[oprsu]_|github_pat_|glpat-|hf_(?=[A-Za-z]{30})|xox[abps]-"
    r"|sk-(?:proj-|svcacct-|admin-|ant-|(?=[A-Za-z0-9]{32}))|nvapi-)[\w-]{20,}"
)
_WORD_BREAK = re.compile(r"\W|(?<=[a-z])(?=[A-Z])")
# Few variables need the remaining patterns, so each is compiled only on its first use.
_URL_LOGIN = r"(?i)(https?)?://([^/:@\s]*)(?::([^@\s]*))?@"
_URL_PARAMETER = r"[?&#;]([\w.-]+)=([^\s&#;\"']+)"
_HEADER_VALUE = r"(?i)=\s*(?:(?:Bearer|Basic)\s+)?([^,]+)"
_PLAIN_WORDS = r"[A-Z]?[a-z_-]+"
_VARIABLE_NAME = r"[A-Z]+(_[A-Z0-9]+)+"
_RUN = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+"


class Secret(NamedTuple):
    """A secret, and where it was found."""

    value: str
    origin: str  # the variable's name, followed by the field's path if the variable holds JSON
    # The value is so ordinary that the name of a file, function or job may contain it by chance.
    may_be_a_name: bool


class SecretFinder:
    """Finds secrets by their names and their form, and by the user's lists of secret and public variables."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._secret_patterns = _patterns(environ.get(SECRET_LIST_VARIABLE, ""))
        self._public_patterns = _patterns(environ.get(PUBLIC_LIST_VARIABLE, ""))

    def secrets(self) -> Iterator[Secret]:
        """Yields all secrets that the variables hold, in a deterministic order."""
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
        words = _normalized_name(name)
        if _HARMLESS_NAME.search(words):
            return False
        if _SECRET_NAME.search(words):
            return True
        if _KEY_NAME.search(words) and not _LOOKUP_KEY_NAME.search(words):
            return True
        return bool(_AMBIGUOUS_NAME.search(words)) and not _looks_like_a_name(value)

    def is_secret_field(self, name: str, value: str) -> bool:
        """Whether a JSON field, such as an entry of a CI matrix, is secret.

        This is stricter than `is_secret`, because many fields with a secret-like name only select an option.
        """
        if len(value) < LEAST_CHARACTERS or not self.is_secret(name, value):
            return False
        if re.fullmatch(_VARIABLE_NAME, value) and self.is_secret(value, ""):
            return False  # The value is only the name of a secret, as used in `secrets[matrix.token]`.
        if name.lower() in _OPTION_FIELDS:
            return not _password(value, name).may_be_a_name
        return self._is_definitely_secret_name(name) or not _looks_like_a_name(value)

    def _in_variable(self, name: str, value: str) -> Iterator[Secret]:
        """Yields the secrets in one variable: its whole value, its JSON fields, and any secret parts."""
        is_secret = self.is_secret(name, value)
        if is_secret:
            yield self._whole_value(name, value, origin=name)
        fields = _json_fields(value)
        for origin, field, text in fields:
            if self.is_secret_field(field, text):
                yield self._whole_value(field, text, origin=name + origin)
                yield from _pieces(text, name + origin)
            elif is_secret and not _HARMLESS_NAME.search(_normalized_name(field)):
                yield Secret(text, name + origin, _looks_like_a_name(text))
            yield from self._embedded(text, name + origin)
        if fields:
            return
        if is_secret:
            yield from _pieces(value, name)
        if name.endswith("_HEADERS"):
            for text in re.findall(_HEADER_VALUE, unquoted(value)):
                yield _password(text.strip(), name)
        yield from self._embedded(value, name)

    def _whole_value(self, name: str, value: str, *, origin: str) -> Secret:
        if self._is_definitely_secret_name(name):
            return _password(value, origin)
        return Secret(value, origin, _looks_like_a_name(value))

    def _is_definitely_secret_name(self, name: str) -> bool:
        return bool(_SECRET_NAME.search(_normalized_name(name))) or _is_listed(name, self._secret_patterns)

    def _embedded(self, text: str, origin: str) -> Iterator[Secret]:
        """Yields the secrets inside a text: tokens with a known prefix, and credentials in URLs."""
        for token in _TOKEN.findall(text):
            yield Secret(token, origin, may_be_a_name=False)
        if "://" not in text:
            return
        for web_scheme, user, password in re.findall(_URL_LOGIN, text):
            yield _password(password, origin)
            is_name = _looks_like_a_name(unquoted(user))
            if not is_name or (web_scheme and password in ("", "x-oauth-basic")):
                yield Secret(user, origin, is_name)
        for name, value in re.findall(_URL_PARAMETER, text):
            if self.is_secret(name, value):
                yield self._whole_value(name, value, origin=origin)


def _patterns(text: str) -> "list[str]":
    return text.upper().replace(",", " ").split()


def _is_listed(name: str, patterns: "list[str]") -> bool:
    return any(fnmatchcase(name.upper(), pattern) for pattern in patterns)


def _normalized_name(name: str) -> str:
    """`apiKey`, `api.key` and `API-KEY` all become `API_KEY`."""
    return _WORD_BREAK.sub("_", name).upper()


def _password(value: str, origin: str) -> Secret:
    """Wraps a value that is definitely secret. It may occur in a name only if it is a plain word."""
    is_word = len(value) <= _MAX_WORD_CHARACTERS and re.fullmatch(_PLAIN_WORDS, value)
    return Secret(value, origin, bool(is_word))


def _pieces(value: str, origin: str) -> Iterator[Secret]:
    """Yields the long lines or comma-separated entries of a secret, since each can appear on its own."""
    for piece in re.split(r"[\r\n,]", value):
        if len(piece.strip()) >= _MIN_PIECE_CHARACTERS:
            yield Secret(piece.strip(), origin, may_be_a_name=False)


def _looks_like_a_name(value: str) -> bool:
    """Whether a value consists of short words and numbers, like `meta-llama/Llama-3.1-8B`.

    A randomly generated key does not.
    """
    words = re.split(r"[-_./:@ ]", value)
    for word in words:
        runs = re.findall(_RUN, word)
        if "".join(runs) != word or len(runs) > _MAX_RUNS_IN_A_WORD or len(word) >= _MIN_PIECE_CHARACTERS:
            return False
    is_long_hex = len(value) >= _MIN_PIECE_CHARACTERS and not re.search("[g-zG-Z]", value)
    return not is_long_hex


def _json_fields(value: str) -> "list[tuple[str, str, str]]":
    """Lists each string in a JSON object or array as (path, field name, string).

    A path looks like `.auths.0`. The list is empty if the value is not a JSON object or array.
    """
    if not value.startswith(("{", "[")):
        return []
    try:
        return list(_texts(json.loads(value, strict=False, parse_int=str), path="", field=""))
    except (ValueError, RecursionError):
        return []


def _texts(value: object, path: str, field: str) -> "Iterator[tuple[str, str, str]]":
    if isinstance(value, str):
        yield path, field, value.strip()
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _texts(item, f"{path}.{index}", field)
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            # The key itself may be a token, so use its index unless it looks like a name.
            shown = key if _looks_like_a_name(key) else index
            yield from _texts(item, f"{path}.{shown}", key)
