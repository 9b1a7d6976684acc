"""Distinguishes a device's out-of-memory errors from other errors."""

from __future__ import annotations

from ..inprocess.failures import recognize
from ..inprocess.known_errors import locate

# cuBLAS also reports a failed allocation after a kernel fault. Repeating the test is safe even then: the
# context is broken, so the second attempt fails too.
OOM_KINDS = ("out_of_memory", "cublas_allocation")
# These say only that another process failed, which it may have done for lack of memory.
_VAGUE_KINDS = ("collective_timeout", "peer_lost", "signal", "child_failed")
_PRINTED_KINDS = (
    *OOM_KINDS,
    "host_out_of_memory",
    "illegal_access",
    "device_assert",
    "ecc_error",
    "gpu_hang",
    "kernel_resources",
    "killed",
)
_MAX_OUTPUT_CHARACTERS = 200_000


def kind_of_error(error: BaseException, output: str) -> str | None:
    """Returns the `FailureKind` of an error, or else of an error in the test's output. None if unknown."""
    # Whatever a test does after it has caught a refusal, it would not have done with the device to itself.
    failure = recognize(error, lambda: output, includes_doubtful=True)
    if failure and failure["failure"] not in _VAGUE_KINDS:
        return str(failure["failure"])
    return kind_in_output(output)


def kind_in_output(output: str) -> str | None:
    """Returns the kind of a memory error or a kernel's fault in printed output, or None if there is none."""
    located = locate(output[-_MAX_OUTPUT_CHARACTERS:])
    return located[0] if located and located[0] in _PRINTED_KINDS else None
