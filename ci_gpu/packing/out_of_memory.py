"""Distinguishes a device's out-of-memory errors from other errors."""

from __future__ import annotations

from ..inprocess.failures import recognize

# cuBLAS also reports a failed allocation after a kernel fault. Repeating the test is safe even then: the
# context is broken, so the second attempt fails too.
OOM_KINDS = ("out_of_memory", "cublas_allocation")


def kind_of_error(error: BaseException, output: str) -> str | None:
    """Returns the `FailureKind` of an error, or else of an error in the test's output. None if unknown."""
    failure = recognize(error, lambda: output)
    return str(failure["failure"]) if failure else kind_in_output(output)


def kind_in_output(output: str) -> str | None:
    """Returns the `FailureKind` of an error in printed output, or None if there is no known error."""
    failure = recognize(RuntimeError(output), lambda: output)
    return str(failure["failure"]) if failure else None
