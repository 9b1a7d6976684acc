"""Prepares the job's variables for comparing them with those of other processes in /proc."""

import os
from collections.abc import Mapping

DIRECTORY_VARIABLE = b"CI_GPU_DIR"


def as_environ(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    """Encodes variables as `procfs.environ` gives them."""
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
