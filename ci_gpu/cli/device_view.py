"""A device's present state, as `devices` and `doctor` show it."""

import textwrap
from collections.abc import Iterator
from typing import Any

from ci_gpu.model.devices import Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.plain_text import plain
from ci_gpu.model.units import format_size
from ci_gpu.sampler.supervisor.snapshot import DeviceState

_WIDTH = 80
_OWNERS = {"job": "the job's", "foreign": "not the job's", "unknown": "owner unknown"}


def device_json(state: DeviceState) -> dict[str, Any]:
    device = state.device
    metrics = (state.reading or Reading(device.uuid))._asdict()
    del metrics["memory_peak_bytes"], metrics["utilization_peak"]  # these need an earlier tick
    del metrics["read_start_ns"], metrics["read_end_ns"]
    processes = [_process_json(process) for process in state.processes or ()]
    return {
        **{name: getattr(device, name) for name in ("uuid", "index", "name", "vendor", "source")},
        **metrics,
        "needs_reset": state.needs_reset,
        "processes": None if state.processes is None else processes,
        **dict.fromkeys(Inventory.__annotations__),
        **device.inventory,
    }


def _process_json(process: Process) -> dict[str, Any]:
    return {name: getattr(process, name) for name in ("pid", "user", "name", "memory_bytes", "owner")}


def title(state: DeviceState) -> str:
    device = state.device
    return f"{device.vendor} {device.index}: {device.name} ({device.uuid})"


def device_lines(state: DeviceState, *, with_inventory: bool = True) -> Iterator[str]:
    yield from wrap("", title(state))
    yield from wrap("  now      ", _metrics(state.reading))
    if state.processes is None:
        yield from wrap("  used by  ", "unknown")
    for number, process in enumerate(state.processes or ()):
        yield from wrap("  used by  " if number == 0 else " " * 11, _process(process))
    if with_inventory:
        facts: dict[str, object] = {"source": state.device.source, **state.device.inventory}
        facts.pop("metric_sources", None)
        facts |= {
            f"source.{name}": each for name, each in state.device.inventory.get("metric_sources", {}).items()
        }
        yield from wrap("  about    ", " ".join(f"{name}={value}" for name, value in facts.items()))


def wrap(lead: str, text: str) -> Iterator[str]:
    lines = textwrap.wrap(plain(text), _WIDTH - len(lead), break_on_hyphens=False)
    for number, line in enumerate(lines):
        yield (" " * len(lead) if number else lead) + plain(line)


def _metrics(reading: Reading | None) -> str:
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
    return ", ".join(parts) + (f" ({reading.status})" if reading.status else "")


def _process(process: Process) -> str:
    who = " ".join(filter(None, (f"pid {process.pid}", process.user, process.name)))
    return f"{who}: {_size(process.memory_bytes)}, {_OWNERS[process.owner]}"


def _size(size_bytes: int | None) -> str:
    return "unknown" if size_bytes is None else format_size(size_bytes)
