"""Reports export failures: records them in the checkpoint, and warns the user once per cause."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ci_gpu.model.errors import Warn
from ci_gpu.recording.checkpoint import Checkpoint, Signal

if TYPE_CHECKING:
    from ci_gpu.export.transport.endpoint import Endpoint

_ITEMS = {"traces": "spans", "metrics": "metrics"}


class ExportWarnings:
    """Reports the failures of one run's export. Any of the export's threads may call it."""

    def __init__(self, checkpoint: Checkpoint, warn: Warn) -> None:
        self._checkpoint = checkpoint
        self._warn = warn
        self._reported_causes: set[str] = set()
        self._latest_failure: tuple[str, str] | None = None  # (cause, message)
        self._has_explained_unsent = False
        self._is_over = False

    def not_sent(self, endpoint: "Endpoint", detail: str, *, quietly: bool) -> None:
        """Reports a failed request.

        With `quietly`, the user is warned only if a batch is unsent at the end.
        """
        if self._is_over:  # the request was abandoned
            return
        # Omits the signal, so that traces and metrics share one warning.
        cause = f"{endpoint.label}: {detail}"
        message = f"cannot send {_ITEMS[endpoint.signal]} to {cause}"
        self._latest_failure = (cause, message)
        if quietly:
            self._checkpoint.note_error(message)
        else:
            self._explain_unsent(message, cause)

    def not_spooled(self, directory: str, error: OSError) -> None:
        """Reports that a batch could not be written to the spool."""
        message = f"cannot write the spool {directory}: {error.strerror}"
        self._explain_unsent(message, cause=message)

    def partly_rejected(self, endpoint: "Endpoint") -> None:
        """Reports that the receiver dropped a part of a request that it accepted."""
        items = _ITEMS[endpoint.signal]
        message = f"{endpoint.label} took a request but rejected some of its {items}; they are not sent again"
        self._warn_once(message, cause=message)

    def lost(self, positions: Iterable[int], signal: Signal) -> None:
        """Marks batches whose samples are gone as lost, and reports that."""
        self._checkpoint.mark_lost(positions, signal)
        message = "some samples are lost: they were not sent, and they are not in the recording"
        self._warn_once(message, cause=message)

    def stopped(self, message: str) -> None:
        """Reports that a thread of the export has ended on an error."""
        self._explain_unsent(message, cause=message)

    def left_unsent(self, timeout_s: float) -> None:
        """Explains at the end why batches are unsent, unless an earlier warning already did."""
        self._is_over = True
        if self._has_explained_unsent:
            return
        if self._latest_failure:
            cause, message = self._latest_failure
            self._explain_unsent(message, cause)
        else:
            message = f"the export did not finish within {timeout_s:.2g} s"
            self._explain_unsent(message, cause=message)

    def _explain_unsent(self, message: str, cause: str) -> None:
        self._checkpoint.note_error(message)
        self._has_explained_unsent = True
        if not self._checkpoint.disk_error:
            message += "; what is unsent stays in the recording"
        self._warn_once(message, cause)

    def _warn_once(self, message: str, cause: str) -> None:
        if cause not in self._reported_causes:
            self._reported_causes.add(cause)
            self._warn(message)
