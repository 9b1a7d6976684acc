"""Reads the values that tell a job of a matrix from the matrix's other jobs."""

import json
import zlib
from collections.abc import Iterator, Mapping

from ci_gpu.ci.system import Redact

# The Action sets it to `toJSON(matrix)`, for which the runner has no variable.
MATRIX_VARIABLE = "CI_GPU_GITHUB_MATRIX"
_MAX_VALUE_BYTES = 40


def public_matrix(environ: Mapping[str, str], redact: Redact) -> str:
    """Gives the matrix without secrets. Its values are redacted one by one, so that it stays JSON.

    A secret is named after its field, which is the same whatever other variables a step has.
    """
    # A probe imports this module, but never comes here.
    from ci_gpu.inprocess.redaction import placeholder
    from ci_gpu.inprocess.secret_values import SecretFinder

    finder = SecretFinder(environ)

    def public(field: str, value: object) -> object:
        if isinstance(value, dict):
            return {key: public(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [public(field, item) for item in value]
        if value is None:
            return None
        text = _as_text(value)
        return placeholder(field) if finder.is_secret_field(field, text) else redact(text)

    return json.dumps(public("", _parse(environ.get(MATRIX_VARIABLE, ""))))


def matrix_label(matrix_json: str) -> str:
    """Lists a job's matrix values, as in "h100, 3.12". It is empty outside a matrix."""
    return ", ".join(_short_values(_parse(matrix_json)))


def _short_values(value: object) -> Iterator[str]:
    """Yields the values at any depth. A long one may be a command line, so only its checksum is kept."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _short_values(item)
    elif value is not None:
        encoded = _as_text(value).encode(errors="replace")
        yield encoded.decode() if len(encoded) <= _MAX_VALUE_BYTES else f"{zlib.crc32(encoded):08x}"


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _parse(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
