"""Keeps the CI system's credentials out of processes that outlive a step or run a vendor's code."""

import re
from collections.abc import Mapping

from ci_gpu.ci.systems import SYSTEMS

# The endpoint is included because a URL can contain a password.
_RECEIVER_VARIABLES = (
    r"OTEL_EXPORTER_OTLP_\w*(HEADERS|ENDPOINT)",
    r"CI_GPU_(HEADERS|ENDPOINT|TOKEN_COMMAND)",
)


def without_tokens(environ: Mapping[str, str]) -> dict[str, str]:
    """Removes the variables that may hold a credential of any CI system, or of the OTLP receiver.

    This uses a deny list rather than an allow list, because vendors' libraries read many variables.
    """
    patterns = [pattern for system in SYSTEMS for pattern in system.token_variables]
    is_token = re.compile("|".join([*patterns, *_RECEIVER_VARIABLES])).fullmatch
    return {name: value for name, value in environ.items() if not is_token(name)}
