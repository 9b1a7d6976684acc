"""Waits until all of the job's devices qualify."""

import time
from collections.abc import Callable

from ci_gpu.gates.answer import GateAnswer, Result, decide
from ci_gpu.gates.conditions import Conditions, objections_by_uuid, unlisted_objections, with_caveats
from ci_gpu.model.phrasing import count
from ci_gpu.model.units import format_duration, format_size
from ci_gpu.sampler.supervisor.snapshot import Snapshot, SnapshotReader
from ci_gpu.settings import timeouts

_POLL_INTERVAL_S = 0.25
_MIN_PROGRESS_INTERVAL_S = 2
_MAX_PROGRESS_INTERVAL_S = 30


def wait(
    reader: SnapshotReader, conditions: Conditions, timeout_s: float, show_progress: Callable[[str], None]
) -> tuple[GateAnswer, Snapshot]:
    """Polls the devices until they all meet the conditions. Returns the answer and the last snapshot.

    With a timeout of 0 it takes one snapshot, however long the driver takes to start.
    """
    start_s = time.monotonic()
    progress_due_s = 0.0
    while True:
        left_s = start_s + timeout_s - time.monotonic()
        snapshot = reader.look(max(left_s, timeouts.LEAST_LOOK_S)) if timeout_s else reader.look()
        answer = _judge(snapshot, conditions)
        waited_s = time.monotonic() - start_s
        has_no_device = snapshot.complete and not snapshot.devices
        if answer.result is Result.YES or has_no_device:
            return answer, snapshot
        if why := _why_waiting_cannot_help(snapshot, conditions):
            return answer._replace(reason=f"{why}: {answer.reason}"), snapshot
        waited = format_duration(waited_s)
        if waited_s >= timeout_s:
            return answer._replace(reason=f"after {waited}, {answer.reason}"), snapshot
        if waited_s >= progress_due_s:
            show_progress(f"waiting ({waited} of {format_duration(timeout_s)}): {answer.reason}")
            # The interval between progress messages doubles each time, up to a limit.
            progress_interval_s = min(max(waited_s, _MIN_PROGRESS_INTERVAL_S), _MAX_PROGRESS_INTERVAL_S)
            progress_due_s = waited_s + progress_interval_s
        time.sleep(min(_POLL_INTERVAL_S, timeout_s - waited_s))


def _judge(snapshot: Snapshot, conditions: Conditions) -> GateAnswer:
    objections = [*objections_by_uuid(snapshot.devices, conditions).values(), *unlisted_objections(snapshot)]
    return decide(objections, with_caveats(f"{count(len(snapshot.devices), 'GPU')} ready", snapshot))


def _why_waiting_cannot_help(snapshot: Snapshot, conditions: Conditions) -> str | None:
    """Returns a reason if a device needs a reset, or has less total memory than must be free."""
    if any(state.needs_reset for state in snapshot.devices):  # continued polling would also block the reset
        return "waiting cannot help"
    if conditions.free_bytes is None:
        return None
    readings = [state.reading for state in snapshot.devices if state.reading]
    totals_bytes = [
        reading.memory_total_bytes for reading in readings if reading.memory_free_bytes is not None
    ]
    for total_bytes in filter(None, totals_bytes):
        if total_bytes < conditions.free_bytes:
            return f"waiting cannot help a device of {format_size(total_bytes)}"
    return None
