"""Waits until all of the job's devices qualify."""

import time
from collections.abc import Callable

from ci_gpu.gates.answer import Answer, Result, decide
from ci_gpu.gates.needs import Needs, objections_by_uuid, unlisted, with_caveats
from ci_gpu.model.units import format_duration, format_size
from ci_gpu.report.names import count
from ci_gpu.sampler.supervisor.snapshot import Snapshot, SnapshotReader
from ci_gpu.settings import timeouts

_BETWEEN_LOOKS_S = 0.25
_FIRST_PROGRESS_S = 2
_MOST_BETWEEN_PROGRESS_S = 30


def wait(
    reader: SnapshotReader, needs: Needs, timeout_s: float, show_progress: Callable[[str], None]
) -> tuple[Answer, Snapshot]:
    """With a timeout of 0 it looks once, for as long as the driver takes to start."""
    start_s = time.monotonic()
    progress_due_s = 0.0
    while True:
        left_s = start_s + timeout_s - time.monotonic()
        snapshot = reader.look(max(left_s, timeouts.LEAST_LOOK_S)) if timeout_s else reader.look()
        objections = [*objections_by_uuid(snapshot.devices, needs).values(), *unlisted(snapshot)]
        answer = decide(objections, with_caveats(f"{count(len(snapshot.devices), 'GPU')} ready", snapshot))
        waited_s = time.monotonic() - start_s
        if answer.result is Result.YES or (snapshot.complete and not snapshot.devices):
            return answer, snapshot
        if any(state.needs_reset for state in snapshot.devices):  # and looking would keep it from being reset
            return answer._replace(reason=f"waiting cannot help: {answer.reason}"), snapshot
        if (smallest_bytes := _too_small_bytes(snapshot, needs)) is not None:
            why = f"waiting cannot help a device of {format_size(smallest_bytes)}"
            return answer._replace(reason=f"{why}: {answer.reason}"), snapshot
        if waited_s >= timeout_s:
            return answer._replace(reason=f"after {format_duration(waited_s)}, {answer.reason}"), snapshot
        if waited_s >= progress_due_s:
            show_progress(
                f"waiting ({format_duration(waited_s)} of {format_duration(timeout_s)}): {answer.reason}"
            )
            progress_due_s = waited_s + min(max(waited_s, _FIRST_PROGRESS_S), _MOST_BETWEEN_PROGRESS_S)
        time.sleep(min(_BETWEEN_LOOKS_S, timeout_s - waited_s))


def _too_small_bytes(snapshot: Snapshot, needs: Needs) -> int | None:
    """The size of a device that has less in all than the job wants free."""
    readings = [s.reading for s in snapshot.devices if s.reading and s.reading.memory_free_bytes is not None]
    totals = filter(None, (reading.memory_total_bytes for reading in readings))
    return next((total for total in totals if total < (needs.free_bytes or 0)), None)
