"""Reports the export's failures: in the checkpoint, and to the user in one line for each cause."""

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
        self._told_causes: set[str] = set()
        self._latest_failure: tuple[str, str] | None = None  # its cause and its message
        self._has_explained_unsent = False
        self._is_over = False

    def not_sent(self, endpoint: "Endpoint", detail: str, *, quietly: bool) -> None:
        """Reports a failed request. With `quietly`, the user is told only if a batch is left at the end."""
        if self._is_over:  # the request was abandoned
            return
        cause = f"{endpoint.label}: {detail}"  # the same for both signals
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
        self._tell_once(message, cause=message)

    def lost(self, positions: Iterable[int], signal: Signal) -> None:
        """Marks batches whose samples are gone as lost, and reports that."""
        self._checkpoint.mark_lost(positions, signal)
        message = "some samples are lost: they were not sent, and they are not in the recording"
        self._tell_once(message, cause=message)

    def stopped(self, message: str) -> None:
        """Reports that a thread of the export has ended on an error."""
        self._explain_unsent(message, cause=message)

    def left_unsent(self, timeout_s: float) -> None:
        """Says at the end why batches are unsent, unless the user has been told."""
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
        self._tell_once(message, cause)

    def _tell_once(self, message: str, cause: str) -> None:
        if cause not in self._told_causes:
            self._told_causes.add(cause)
            self._warn(message)
