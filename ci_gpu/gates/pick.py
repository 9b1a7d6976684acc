"""Chooses among the job's devices."""

from collections.abc import Collection, Iterable, Sequence
from math import inf
from typing import NamedTuple

from ci_gpu.devices.vendors import VENDORS_BY_NAME
from ci_gpu.gates.answer import Answer, Objection, Result, in_one_line, no, unknown
from ci_gpu.gates.needs import (
    Needs,
    in_use_by,
    is_taken,
    label_devices,
    objections_by_uuid,
    taken,
    unlisted,
    with_caveats,
)
from ci_gpu.model.devices import Device
from ci_gpu.model.units import format_size
from ci_gpu.report.names import count, listing
from ci_gpu.sampler.supervisor.snapshot import DeviceState, Snapshot


class Order(NamedTuple):
    """How many devices are wanted, and of what kind."""

    wanted: int
    free_bytes: int = 0  # even 0 rules out a device whose free memory is unknown
    max_utilization: float | None = None
    balance: float = 0.8


class Choice(NamedTuple):
    """The answer of `pick`."""

    answer: Answer
    devices: tuple[Device, ...] = ()  # the best first


def memory_of(device: Device) -> str:
    """The same for devices that share their memory."""
    return device.memory_pool or device.uuid


def choose(snapshot: Snapshot, order: Order, held: Collection[str]) -> Choice:
    """`held` has the UUIDs of the devices that other picks hold."""
    labels = label_devices(snapshot.devices)
    objections = _objections(snapshot, order, held, labels)
    kinds = _by_kind(state for state in snapshot.devices if state.device.uuid not in objections)
    sets = [found for states in kinds if (found := _first_balanced(states, order))]
    if sets:
        devices = tuple(state.device for state in min(sets, key=lambda found: list(map(_rank, found))))
        reason = f"picked {listing([labels[device.uuid] for device in devices], most=len(devices))}"
        return Choice(Answer(Result.YES, with_caveats(reason, snapshot)), devices)
    return Choice(_refusal(snapshot, order, max(kinds, key=len, default=[]), objections, labels))


def _objections(
    snapshot: Snapshot, order: Order, held: Collection[str], labels: dict[str, str]
) -> dict[str, Objection]:
    needs = Needs(free_bytes=order.free_bytes, max_utilization=order.max_utilization)
    objections = objections_by_uuid(snapshot.devices, needs)
    for state in snapshot.devices:
        device = state.device
        processes = state.processes
        uuid = state.device.uuid
        if uuid in held:
            objections[uuid] = no(f"{labels[uuid]} is held by another pick{in_use_by(processes)}", uuid)
        elif is_taken(state):
            objections[uuid] = taken(state, labels[uuid])
        elif not (device.mask_variable and device.mask_value):
            objections.setdefault(uuid, unknown(f"no mask is known to select {labels[uuid]}", uuid))
    return objections


def _by_kind(states: Iterable[DeviceState]) -> list[list[DeviceState]]:
    """Those that one process can use together, the best first, and of those that share memory only one."""
    kinds: dict[tuple[object, ...], dict[str, DeviceState]] = {}
    for state in sorted(states, key=_rank):
        device = state.device
        kind = (device.vendor, device.mask_variable, device.parent_uuid is None)
        kinds.setdefault(kind, {}).setdefault(memory_of(device), state)
    return [list(by_memory.values()) for by_memory in kinds.values()]


def _free_bytes(state: DeviceState) -> int:
    free_bytes = state.reading.memory_free_bytes if state.reading else None
    assert free_bytes is not None, "such a device does not qualify"
    return free_bytes


def _rank(state: DeviceState) -> tuple[int, float]:
    utilization = state.reading.utilization if state.reading else None
    return -_free_bytes(state), inf if utilization is None else utilization


def _first_balanced(ranked: Sequence[DeviceState], order: Order) -> Sequence[DeviceState]:
    """If any set is balanced, then so is one of neighbours in the ranking."""
    sets = _possible_sets(ranked, order.wanted)
    return next((s for s in sets if _free_bytes(s[-1]) >= _free_bytes(s[0]) * order.balance), ())


def _possible_sets(ranked: Sequence[DeviceState], wanted: int) -> list[Sequence[DeviceState]]:
    if not VENDORS_BY_NAME[ranked[0].device.vendor].masks_only_neighbours:
        return [ranked[first : first + wanted] for first in range(len(ranked) - wanted + 1)]
    runs = ([s for s in ranked if 0 <= s.device.index - first.device.index < wanted] for first in ranked)
    return [run for run in runs if len(run) == wanted]


def _refusal(
    snapshot: Snapshot,
    order: Order,
    qualified: Sequence[DeviceState],
    by_uuid: dict[str, Objection],
    labels: dict[str, str],
) -> Answer:
    """It cannot tell if the devices that are unknown could have made up the number."""
    missing = unlisted(snapshot)
    unclear = sum(objection.result is Result.UNKNOWN for objection in by_uuid.values())
    could_be = bool(missing) or (unclear > 0 and len(qualified) + unclear >= order.wanted)
    result = Result.UNKNOWN if could_be else Result.NO
    objections = sorted([*missing, *by_uuid.values()], key=lambda objection: objection.result is not result)
    if len(qualified) >= order.wanted and not _possible_sets(qualified, order.wanted):
        summary = f"no {order.wanted} free GPUs are next to each other, which their mask requires"
    elif len(qualified) >= order.wanted:
        free = [f"{labels[s.device.uuid]} has {format_size(_free_bytes(s))}" for s in qualified]
        summary = f"no {order.wanted} GPUs have free memory within a balance of {order.balance:g}"
        summary += f" ({listing(free, most=8)})"
    else:
        summary = f"{count(order.wanted, 'GPU')} wanted, and {len(qualified)} of {len(labels)} can be had"
        if len(qualified) + len(by_uuid) < len(labels):
            summary += " together (the others share memory with these, or are of another vendor or kind)"
    reason = ": ".join(filter(None, (summary if labels else "", in_one_line(objections))))
    return Answer(result, reason, tuple(objections))
