"""Shows a device's present state, as text or as JSON."""

import textwrap
from collections.abc import Iterable, Iterator

from ci_gpu.model.devices import Device, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.plain_text import plain
from ci_gpu.model.units import format_size
from ci_gpu.sampler.supervisor.snapshot import DeviceState

_WIDTH = 80
_OWNERS = {"job": "the job's", "foreign": "not the job's", "unknown": "owner unknown"}
# Fields of `Reading` that are meaningful only during continuous sampling.
_ONLY_FOR_TICKS = ("memory_peak_bytes", "utilization_peak", "read_start_ns", "read_end_ns")


def device_json(state: DeviceState) -> dict[str, object]:
    """Returns everything known about a device. Every field is present, and unknown fields are None."""
    device = state.device
    reading = state.reading or Reading(device.uuid)
    return {
        **{name: getattr(device, name) for name in ("uuid", "index", "name", "vendor", "source")},
        **{name: value for name, value in reading._asdict().items() if name not in _ONLY_FOR_TICKS},
        "needs_reset": state.needs_reset,
        "processes": None if state.processes is None else list(map(_process_json, state.processes)),
        **dict.fromkeys(Inventory.__annotations__),
        **device.inventory,
    }


def _process_json(process: Process) -> dict[str, object]:
    return {name: getattr(process, name) for name in ("pid", "user", "name", "memory_bytes", "owner")}


def device_title(state: DeviceState) -> str:
    """Names a device by its vendor, number, model and UUID."""
    device = state.device
    return f"{device.vendor} {device.index}: {device.name} ({device.uuid})"


def device_lines(state: DeviceState, *, with_inventory: bool = True) -> Iterator[str]:
    """Yields a device's title, figures, processes and fixed facts, as lines for a terminal."""
    yield from labelled_lines("", [device_title(state)])
    yield from labelled_lines("  now      ", [_figures(state.reading)])
    users = ["unknown"] if state.processes is None else list(map(_process, state.processes))
    yield from labelled_lines("  used by  ", users)
    if with_inventory:
        yield from labelled_lines("  about    ", [_inventory(state.device)])


def labelled_lines(label: str, items: Iterable[str]) -> Iterator[str]:
    """Yields the items as wrapped lines, each item starting a new line.

    The first line is prefixed with the label, and the other lines are indented to match.
    """
    lead = label
    for item in items:
        for line in textwrap.wrap(plain(item), _WIDTH - len(label), break_on_hyphens=False):
            yield lead + plain(line)  # sanitize again: wrapping may move a log command to the start of a line
            lead = " " * len(label)


def _figures(reading: Reading | None) -> str:
    if reading is None:
        return "no answer"
    busy = "utilization unknown" if reading.utilization is None else f"{reading.utilization:.3g}% busy"
    parts = [busy, f"memory {_size(reading.memory_used_bytes)} of {_size(reading.memory_total_bytes)}"]
    if reading.gtt_used_bytes is not None:
        parts.append(f"{_size(reading.gtt_used_bytes)} of that in GTT")
    if reading.temperature_c is not None:
        parts.append(f"{reading.temperature_c:.0f} C")
    if reading.power_w is not None:
        parts.append(f"{reading.power_w:.0f} W")
    status = f" ({reading.status})" if reading.status else ""
    return ", ".join(parts) + status


def _process(process: Process) -> str:
    who = " ".join(filter(None, (f"pid {process.pid}", process.user, process.name)))
    return f"{who}: {_size(process.memory_bytes)}, {_OWNERS[process.owner]}"


def _inventory(device: Device) -> str:
    facts: dict[str, object] = {"source": device.source, **device.inventory}
    facts.pop("metric_sources", None)
    for metric, source in device.inventory.get("metric_sources", {}).items():
        facts[f"source.{metric}"] = source
    return " ".join(f"{name}={value}" for name, value in facts.items())


def _size(size_bytes: int | None) -> str:
    return "unknown" if size_bytes is None else format_size(size_bytes)
