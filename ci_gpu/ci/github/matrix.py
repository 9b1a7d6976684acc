"""Reads the matrix values that distinguish a job from the other jobs of its matrix."""

import json
import zlib
from collections.abc import Iterator, Mapping

from ci_gpu.ci.system import Redact

# The Action sets this variable to `toJSON(matrix)`, which the runner does not export.
MATRIX_VARIABLE = "CI_GPU_GITHUB_MATRIX"
_MAX_VALUE_BYTES = 40


def public_matrix(environ: Mapping[str, str], redact: Redact) -> str:
    """Returns the matrix as JSON with secrets redacted.

    Values are redacted one by one, so that the result is still valid JSON. A secret's placeholder is named
    after its matrix field, so that it is the same in every step, whatever variables the step has.
    """
    # Imported here because probes import this module but never call this function.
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
    """Yields the values at any depth.

    A long value, which may be a command line, is replaced by its checksum.
    """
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
