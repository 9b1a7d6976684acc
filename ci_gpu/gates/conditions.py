"""Checks a device's current state against the conditions of `wait` and `pick`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ci_gpu.devices.vendors import VENDORS_BY_NAME
from ci_gpu.gates.answer import Objection, Result, no, sizes_apart, unknown
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.phrasing import listing
from ci_gpu.report.names import describe_process
from ci_gpu.sampler.supervisor.snapshot import DeviceState, Snapshot
from ci_gpu.settings.thresholds import idle_use_bytes


class Conditions(NamedTuple):
    """What a job requires of each device. A condition that is None is not checked."""

    free_bytes: int | None = None  # the minimum free memory
    used_below_bytes: int | None = None
    used_below_percent: float | None = None
    max_utilization: float | None = None
    empty: bool = False  # used memory must be below what the device reports with no process on it


def objections_by_uuid(states: Sequence[DeviceState], conditions: Conditions) -> dict[str, Objection]:
    """Returns one objection for each device that does not qualify, naming the processes that use it."""
    labels = label_devices(states)
    objections = {}
    # A vendor's explanation for missing figures is shown only once, for its first affected device.
    explanations = {name: vendor.why_no_figures for name, vendor in VENDORS_BY_NAME.items()}
    for state in states:
        uuid = state.device.uuid
        if state.needs_reset:
            objections[uuid] = no(f"{labels[uuid]} needs a reset, its driver says", uuid)
        elif conditions.empty and is_taken(state):
            objections[uuid] = taken_objection(state, labels[uuid])
        elif shortfalls := list(_shortfalls(state.device, state.reading, conditions)):
            explanation = None if state.has_figures else explanations.pop(state.device.vendor, None)
            objections[uuid] = _merge(shortfalls, state, labels[uuid], explanation)
    return objections


def _merge(shortfalls: list[Objection], state: DeviceState, label: str, explanation: str | None) -> Objection:
    """Merges all of a device's unmet conditions into one objection."""
    result = min(shortfall.result for shortfall in shortfalls)
    message = " and ".join(dict.fromkeys(shortfall.message for shortfall in shortfalls))
    if result is Result.NO:
        message += in_use_by(state.processes)
    if explanation:
        message += f" ({explanation})"
    return Objection(result, f"{label} {message}", state.device.uuid)


def is_taken(state: DeviceState) -> bool:
    """Whether the device accepts only one process at a time, and a process is known to be using it."""
    vendor = VENDORS_BY_NAME[state.device.vendor]
    if not vendor.is_exclusive:
        return False
    if state.processes:
        return True
    if vendor.figures_come_from_owner and state.has_figures:
        return True
    used_bytes = state.reading.memory_used_bytes if state.reading else None
    # Unknown memory use does not count as taken. A condition on memory reports it as unknown instead.
    return used_bytes is not None and used_bytes >= idle_use_bytes(state.device)


def taken_objection(state: DeviceState, label: str) -> Objection:
    """Makes the objection to a device that `is_taken`."""
    return no(f"{label} is taken and cannot be shared{in_use_by(state.processes)}", state.device.uuid)


def in_use_by(processes: Sequence[Process] | None) -> str:
    """Returns a clause such as ", in use by ..." for a message, or "" if no process is known."""
    return f", in use by {listing(list(map(describe_process, processes)))}" if processes else ""


def unlisted_objections(snapshot: Snapshot) -> list[Objection]:
    """Returns an objection if the snapshot has no devices or may be missing some."""
    if snapshot.devices and snapshot.complete:
        return []
    why = "; ".join(snapshot.problems) or "one is not answering"
    if not snapshot.devices:
        return [unknown(f"no GPU was found ({why})")]
    return [unknown(f"some devices may be missing ({why}); --source can leave out a vendor that has none")]


def with_caveats(reason: str, snapshot: Snapshot) -> str:
    """Appends the sources' warnings, such as about an unreadable mask, to the reason for a yes."""
    return f"{reason} ({'; '.join(snapshot.problems)})" if snapshot.problems else reason


def label_devices(states: Sequence[DeviceState]) -> dict[str, str]:
    """Returns the label of each device for use in messages, keyed by UUID.

    A label looks like `GPU 0`. The UUID is appended if several devices share the index, or if the device is a
    slice, whose index is only its position in the list.
    """
    devices = [state.device for state in states]
    index_counts = Counter(device.index for device in devices)
    labels = {}
    for device in devices:
        labels[device.uuid] = f"GPU {device.index}"
        if index_counts[device.index] > 1 or device.parent_uuid:
            labels[device.uuid] += f" ({device.uuid})"
    return labels


def _shortfalls(device: Device, reading: Reading | None, conditions: Conditions) -> Iterator[Objection]:
    """Yields an objection for each unmet condition. Each message is worded to follow the device's label."""
    if reading is None:
        yield unknown("does not answer")
        return
    if reading.status == "lost":
        yield unknown("is lost")
        return
    if conditions.free_bytes is not None:
        yield from _free(reading, conditions.free_bytes)
    if conditions.used_below_bytes is not None:
        yield from _used(reading, conditions.used_below_bytes)
    if conditions.empty:
        yield from _used(reading, idle_use_bytes(device))
    if conditions.used_below_percent is not None:
        yield from _used_percent(reading, conditions.used_below_percent)
    if conditions.max_utilization is not None:
        yield from _utilization(reading, conditions.max_utilization)


def _free(reading: Reading, least_bytes: int) -> Iterator[Objection]:
    if reading.memory_free_bytes is None:
        yield _missing("free memory", reading)
    elif reading.memory_free_bytes < least_bytes:
        free, least = sizes_apart(reading.memory_free_bytes, least_bytes)
        yield no(f"has {free} free, less than {least}")


def _used(reading: Reading, limit_bytes: int) -> Iterator[Objection]:
    if reading.memory_used_bytes is None:
        yield _missing("used memory", reading)
    elif reading.memory_used_bytes >= limit_bytes:
        used, limit = sizes_apart(reading.memory_used_bytes, limit_bytes)
        yield no(f"has {used} used, not below {limit}")


def _used_percent(reading: Reading, limit: float) -> Iterator[Objection]:
    if reading.memory_used_bytes is None:
        yield _missing("used memory", reading)
    elif not reading.memory_total_bytes:
        yield _missing("total memory", reading)
    else:
        percent = 100 * reading.memory_used_bytes / reading.memory_total_bytes
        if percent >= limit:
            yield no(f"has {percent:.1f}% of its memory used, not below {limit:g}%")


def _utilization(reading: Reading, most: float) -> Iterator[Objection]:
    if reading.utilization is None:
        yield _missing("utilization", reading)
    elif reading.utilization > most:
        yield no(f"is at {reading.utilization:g}% utilization, over {most:g}%")


def _missing(metric: str, reading: Reading) -> Objection:
    return unknown(f"does not give its {metric}" + (f" ({reading.status})" if reading.status else ""))
