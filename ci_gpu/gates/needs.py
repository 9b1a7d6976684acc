"""What a job asks of a device now, and how one falls short."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ci_gpu.devices.vendors import VENDORS_BY_NAME
from ci_gpu.gates.answer import Objection, Result, no, sizes_apart, unknown
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.report.names import describe_process, listing
from ci_gpu.sampler.supervisor.snapshot import DeviceState, Snapshot
from ci_gpu.settings.thresholds import idle_use_bytes


class Needs(NamedTuple):
    """The conditions of `wait` and `pick`. One that is None is not asked."""

    free_bytes: int | None = None
    used_below_bytes: int | None = None
    used_below_percent: float | None = None
    max_utilization: float | None = None
    empty: bool = False  # no more memory in use than a device shows with no process on it


def objections_by_uuid(states: Sequence[DeviceState], needs: Needs) -> dict[str, Objection]:
    """One for each device that does not qualify. It names the processes in the way."""
    labels = label_devices(states)
    objections = {}
    explained_vendors = set()
    for state in states:
        device, reading, processes, _, needs_reset = state
        if needs_reset:
            objections[device.uuid] = no(f"{labels[device.uuid]} needs a reset, its driver says", device.uuid)
        elif needs.empty and is_taken(state):
            objections[device.uuid] = taken(state, labels[device.uuid])
        elif shortfalls := list(_shortfalls(device, reading, needs)):
            result = min(shortfall.result for shortfall in shortfalls)
            message = " and ".join(dict.fromkeys(shortfall.message for shortfall in shortfalls))
            message += in_use_by(processes) if result is Result.NO else ""
            why = VENDORS_BY_NAME[device.vendor].why_no_figures
            if why and not state.has_figures and device.vendor not in explained_vendors:
                explained_vendors.add(device.vendor)
                message += f" ({why})"
            objections[device.uuid] = Objection(result, f"{labels[device.uuid]} {message}", device.uuid)
    return objections


def is_taken(state: DeviceState) -> bool:
    """Whether it can have only one owner, and has one."""
    vendor = VENDORS_BY_NAME[state.device.vendor]
    reading = state.reading
    if not vendor.is_exclusive:
        return False
    if state.processes or (vendor.figures_come_from_owner and state.has_figures):
        return True
    return ((reading and reading.memory_used_bytes) or 0) >= idle_use_bytes(state.device)


def taken(state: DeviceState, label: str) -> Objection:
    return no(f"{label} is taken and cannot be shared{in_use_by(state.processes)}", state.device.uuid)


def in_use_by(processes: Sequence[Process] | None) -> str:
    return f", in use by {listing(list(map(describe_process, processes)))}" if processes else ""


def unlisted(snapshot: Snapshot) -> list[Objection]:
    """Why the job may have devices that the snapshot lacks, or why it has none."""
    if snapshot.devices and snapshot.complete:
        return []
    why = "; ".join(snapshot.problems) or "one is not answering"
    if not snapshot.devices:
        return [unknown(f"no GPU was found ({why})")]
    return [unknown(f"some devices may be missing ({why}); --source can leave out a vendor that has none")]


def with_caveats(reason: str, snapshot: Snapshot) -> str:
    """A yes, with whatever the sources warned of, such as a mask that they could not make out."""
    return f"{reason} ({'; '.join(snapshot.problems)})" if snapshot.problems else reason


def label_devices(states: Sequence[DeviceState]) -> dict[str, str]:
    """By UUID: `GPU 0`, with the UUID where a number repeats, or is only a slice's place in the list."""
    devices = [state.device for state in states]
    uses = Counter(device.index for device in devices)
    unclear = {d.uuid for d in devices if uses[d.index] > 1 or d.parent_uuid}
    return {d.uuid: f"GPU {d.index}" + (f" ({d.uuid})" if d.uuid in unclear else "") for d in devices}


def _shortfalls(device: Device, reading: Reading | None, needs: Needs) -> Iterator[Objection]:
    if reading is None or reading.status == "lost":
        yield unknown("is lost" if reading else "does not answer")
        return
    if needs.free_bytes is not None:
        yield from _free(reading, needs.free_bytes)
    if needs.used_below_bytes is not None:
        yield from _used(reading, needs.used_below_bytes)
    if needs.empty:
        yield from _used(reading, idle_use_bytes(device))
    if needs.used_below_percent is not None:
        yield from _used_percent(reading, needs.used_below_percent)
    if needs.max_utilization is not None:
        yield from _utilization(reading, needs.max_utilization)


def _free(reading: Reading, least_bytes: int) -> Iterator[Objection]:
    if reading.memory_free_bytes is None:
        yield _missing("free memory", reading)
    elif reading.memory_free_bytes < least_bytes:
        yield no("has {} free, less than {}".format(*sizes_apart(reading.memory_free_bytes, least_bytes)))


def _used(reading: Reading, limit_bytes: int) -> Iterator[Objection]:
    if reading.memory_used_bytes is None:
        yield _missing("used memory", reading)
    elif reading.memory_used_bytes >= limit_bytes:
        yield no("has {} used, not below {}".format(*sizes_apart(reading.memory_used_bytes, limit_bytes)))


def _used_percent(reading: Reading, limit: float) -> Iterator[Objection]:
    if reading.memory_used_bytes is None or not reading.memory_total_bytes:
        yield _missing("used memory" if reading.memory_used_bytes is None else "total memory", reading)
    elif (percent := 100 * reading.memory_used_bytes / reading.memory_total_bytes) >= limit:
        yield no(f"has {percent:.1f}% of its memory used, not below {limit:g}%")


def _utilization(reading: Reading, most: float) -> Iterator[Objection]:
    if reading.utilization is None:
        yield _missing("utilization", reading)
    elif reading.utilization > most:
        yield no(f"is at {reading.utilization:g}% utilization, over {most:g}%")


def _missing(metric: str, reading: Reading) -> Objection:
    return unknown(f"does not give its {metric}" + (f" ({reading.status})" if reading.status else ""))
