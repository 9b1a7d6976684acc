"""NVIDIA's Multi-Process Service (MPS).

If the MPS daemon is running, any process that calls CUDA makes it start a server, which creates a CUDA
context.
"""

import os
from collections.abc import Mapping

_PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
_DEFAULT_PIPES = "/tmp/nvidia-mps"
_NO_PIPES = "/proc/no-mps"  # a directory that cannot exist, as nothing can be created in /proc


def has_daemon(environ: Mapping[str, str]) -> bool:
    """Whether an MPS daemon would serve a process with this environment."""
    return os.path.exists(os.path.join(environ.get(_PIPE_VARIABLE) or _DEFAULT_PIPES, "control"))


def without_mps(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns a copy of the environment in which CUDA finds no MPS daemon."""
    return {**environ, _PIPE_VARIABLE: _NO_PIPES}
