"""Writes to the spool: the folder of span files that vLLM's CI uploads when a job ends."""

import contextlib
import json
import os
from collections.abc import Iterable

from ci_gpu.export.encode.spans import Span
from ci_gpu.recording.checkpoint import Batch

_STATUS_OK = 1
_STATUS_ERROR = 2


class Spool:
    """One run's files in the spool, one for each batch."""

    def __init__(self, directory: str, run_id: str) -> None:
        self.directory = directory
        self._run_id = run_id

    def write(self, batch: Batch, spans: Iterable[Span]) -> None:
        """Writes a batch's file. Raises OSError if it cannot.

        The file is written atomically, because the spool's reader drops everything after a partial line.
        """
        os.makedirs(self.directory, exist_ok=True)
        draft = os.path.join(self.directory, f".ci-gpu-{self._run_id}-{os.getpid()}.tmp")
        try:
            with open(draft, "w", encoding="ascii") as stream:
                stream.writelines(map(self._line, spans))
            os.replace(draft, self._path(batch))
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    def remove(self, batch: Batch) -> None:
        """Deletes a batch's file, if there is one."""
        with contextlib.suppress(OSError):
            os.unlink(self._path(batch))

    def _path(self, batch: Batch) -> str:
        return os.path.join(self.directory, f"spans-ci-gpu-{self._run_id}-{batch.first:09}.jsonl")

    def _line(self, span: Span) -> str:
        fields = {
            "trace_id": span.context.trace_id,
            "span_id": span.context.span_id,
            "parent_span_id": span.parent_span_id or "",
            "name": span.name,
            "start_ns": span.start_ns,
            "end_ns": span.end_ns,
            "attributes": {**span.attributes, "ci.gpu.run.id": self._run_id},  # the format has no resource
            "status_code": _STATUS_ERROR if span.is_error else _STATUS_OK,
            "events": [event._asdict() for event in span.events],
        }
        return json.dumps(fields, separators=(",", ":")) + "\n"
