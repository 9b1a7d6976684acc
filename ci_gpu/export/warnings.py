"""Tells of the export's failures: in the checkpoint, and to the user in one line per cause."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ci_gpu.model.errors import Warn
from ci_gpu.recording.checkpoint import Checkpoint, Signal

if TYPE_CHECKING:
    from ci_gpu.export.transport.endpoint import Endpoint

_ITEMS = {"traces": "spans", "metrics": "metrics"}


class ExportWarnings:
    """One run's. Any of the export's threads may call it."""

    def __init__(self, checkpoint: Checkpoint, warn: Warn) -> None:
        self._checkpoint = checkpoint
        self._warn = warn
        self._told: set[str] = set()
        self._held_back: tuple[str, str] | None = None
        self._has_explained_unsent = self._is_over = False

    def not_sent(self, endpoint: "Endpoint", detail: str, *, quietly: bool) -> None:
        """`quietly`: it may pass, and is told only if something is left at the end."""
        if self._is_over:  # the request was abandoned
            return
        message = f"cannot send {_ITEMS[endpoint.signal]} to {endpoint.label}: {detail}"
        self._held_back = (f"{endpoint.label}: {detail}", message)
        self._checkpoint.note_error(message)
        if not quietly:
            self._explain_unsent(*self._held_back)

    def not_spooled(self, directory: str, error: OSError) -> None:
        message = f"cannot write the spool {directory}: {error.strerror}"
        self._checkpoint.note_error(message)
        self._explain_unsent(message, message)

    def partly_rejected(self, endpoint: "Endpoint") -> None:
        what = _ITEMS[endpoint.signal]
        self._tell(
            f"{endpoint.label} took a request but rejected some of its {what}; they are not sent again"
        )

    def lost(self, positions: Iterable[int], signal: Signal) -> None:
        self._checkpoint.mark_lost(positions, signal)
        self._tell("some samples are lost: they were not sent, and they are not in the recording")

    def stopped(self, message: str) -> None:
        """A thread of the export has ended on an error."""
        self._checkpoint.note_error(message)
        self._explain_unsent(message, message)

    def left_unsent(self, timeout_s: float) -> None:
        """For the end, if the user has not been told why."""
        self._is_over = True
        if self._has_explained_unsent:
            return
        message = f"the export did not finish within {timeout_s:.2g} s"
        cause, message = self._held_back or (message, message)
        self._checkpoint.note_error(message)
        self._explain_unsent(cause, message)

    def _tell(self, message: str, cause: str | None = None) -> None:
        if (cause or message) not in self._told:
            self._told.add(cause or message)
            self._warn(message)

    def _explain_unsent(self, cause: str, message: str) -> None:
        self._has_explained_unsent = True
        is_kept = not self._checkpoint.disk_error
        self._tell(message + ("; what is unsent stays in the recording" if is_kept else ""), cause)
