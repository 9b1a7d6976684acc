"""Tells a refusal of a device's memory from other errors."""

from __future__ import annotations

from ..inprocess.failures import recognize

# cuBLAS gives its error after a bad kernel too. The context is then broken, so a second attempt also fails.
REFUSALS = ("out_of_memory", "cublas_allocation")


def kind_of_error(error: BaseException, output: str) -> str | None:
    """Names the `FailureKind` of an error, or else of one that the test or its subprocesses have printed."""
    failure = recognize(error, lambda: output)
    return str(failure["failure"]) if failure else kind_in_output(output)


def kind_in_output(output: str) -> str | None:
    """Names the `FailureKind` of an error that was printed. None if the output has no known error."""
    failure = recognize(RuntimeError(output), lambda: output)
    return str(failure["failure"]) if failure else None
