"""Chooses the least busy set of the job's devices that one process can use together."""

from collections.abc import Collection, Iterable, Sequence
from math import inf
from typing import NamedTuple

from ci_gpu.devices.vendors import VENDORS_BY_NAME
from ci_gpu.gates.answer import GateAnswer, Objection, Result, in_one_line, no, unknown
from ci_gpu.gates.conditions import (
    Conditions,
    in_use_by,
    is_taken,
    label_devices,
    objections_by_uuid,
    taken_objection,
    unlisted_objections,
    with_caveats,
)
from ci_gpu.model.devices import Device
from ci_gpu.model.phrasing import count, listing
from ci_gpu.model.units import format_size
from ci_gpu.sampler.supervisor.snapshot import DeviceState, Snapshot

DEFAULT_BALANCE = 0.8


class PickRequest(NamedTuple):
    """How many devices are wanted, and in what state."""

    wanted: int  # the number of devices
    free_bytes: int = 0  # the minimum on each device; even 0 excludes a device whose free memory is unknown
    max_utilization: float | None = None
    balance: float = DEFAULT_BALANCE  # the minimum ratio of the lowest to the highest free memory in the set


class PickResult(NamedTuple):
    """The answer of `pick`, with the chosen devices if it is a yes."""

    answer: GateAnswer
    devices: tuple[Device, ...] = ()  # the best first


def memory_id(device: Device) -> str:
    """Returns an identifier for a device's memory. Devices that share memory have the same identifier."""
    return device.memory_pool or device.uuid


def choose(snapshot: Snapshot, request: PickRequest, held: Collection[str]) -> PickResult:
    """Picks the best set of devices, or says why there is none. Other picks hold the UUIDs in `held`."""
    labels = label_devices(snapshot.devices)
    objections = _objections(snapshot, request, held, labels)
    groups = _compatible_groups(state for state in snapshot.devices if state.device.uuid not in objections)
    best_of_groups = [_best_balanced_set(group, request) for group in groups]
    if not any(best_of_groups):
        largest_group = max(groups, key=len, default=[])
        return PickResult(_failure_answer(snapshot, request, largest_group, objections, labels))
    best = min(filter(None, best_of_groups), key=lambda states: list(map(_rank, states)))
    devices = tuple(state.device for state in best)
    reason = f"picked {listing([labels[device.uuid] for device in devices], most=len(devices))}"
    return PickResult(GateAnswer(Result.YES, with_caveats(reason, snapshot)), devices)


def _objections(
    snapshot: Snapshot, request: PickRequest, held: Collection[str], labels: dict[str, str]
) -> dict[str, Objection]:
    """Returns an objection for each device that cannot be picked, by UUID."""
    conditions = Conditions(free_bytes=request.free_bytes, max_utilization=request.max_utilization)
    objections = objections_by_uuid(snapshot.devices, conditions)
    for state in snapshot.devices:
        uuid = state.device.uuid
        if uuid in held:
            objections[uuid] = no(f"{labels[uuid]} is held by another pick{in_use_by(state.processes)}", uuid)
        elif is_taken(state):
            objections[uuid] = taken_objection(state, labels[uuid])
        elif not (state.device.mask_variable and state.device.mask_value):
            objections.setdefault(uuid, unknown(f"no mask is known to select {labels[uuid]}", uuid))
    return objections


def _compatible_groups(states: Iterable[DeviceState]) -> list[list[DeviceState]]:
    """Groups the devices that one process can use together. Each group is sorted best first.

    If several devices share memory, only the best of them is included.
    """
    groups: dict[tuple[object, ...], dict[str, DeviceState]] = {}
    for state in sorted(states, key=_rank):
        device = state.device
        is_slice = device.parent_uuid is not None
        by_memory = groups.setdefault((device.vendor, device.mask_variable, is_slice), {})
        by_memory.setdefault(memory_id(device), state)
    return [list(by_memory.values()) for by_memory in groups.values()]


def _free_bytes(state: DeviceState) -> int:
    free_bytes = state.reading.memory_free_bytes if state.reading else None
    assert free_bytes is not None, "such a device does not qualify"
    return free_bytes


def _rank(state: DeviceState) -> tuple[int, float]:
    """A sort key that puts the most free memory first, and then the lowest utilization."""
    utilization = state.reading.utilization if state.reading else None
    return -_free_bytes(state), inf if utilization is None else utilization


def _best_balanced_set(ranked: Sequence[DeviceState], request: PickRequest) -> Sequence[DeviceState]:
    """Returns the best set whose devices have similar free memory. It is empty if there is none."""
    for states in _possible_sets(ranked, request.wanted):
        if _free_bytes(states[-1]) >= _free_bytes(states[0]) * request.balance:
            return states
    return ()


def _possible_sets(ranked: Sequence[DeviceState], wanted: int) -> list[Sequence[DeviceState]]:
    """Returns the candidate sets of `wanted` devices. Each set is sorted best first."""
    if VENDORS_BY_NAME[ranked[0].device.vendor].masks_only_neighbours:
        runs = [_numbered_from(first.device.index, wanted, ranked) for first in ranked]
        return [run for run in runs if len(run) == wanted]
    # Try only devices that are adjacent in the ranking: if any set is balanced, so is an adjacent set.
    return [ranked[first : first + wanted] for first in range(len(ranked) - wanted + 1)]


def _numbered_from(first_index: int, length: int, states: Sequence[DeviceState]) -> Sequence[DeviceState]:
    return [state for state in states if first_index <= state.device.index < first_index + length]


def _failure_answer(
    snapshot: Snapshot,
    request: PickRequest,
    qualified: Sequence[DeviceState],
    by_uuid: dict[str, Objection],
    labels: dict[str, str],
) -> GateAnswer:
    """Returns a no, or "cannot tell" if devices in an unknown state might have completed the set."""
    unlisted = unlisted_objections(snapshot)
    unknown_count = sum(objection.result is Result.UNKNOWN for objection in by_uuid.values())
    might_suffice = unknown_count > 0 and len(qualified) + unknown_count >= request.wanted
    result = Result.UNKNOWN if unlisted or might_suffice else Result.NO
    objections = [*unlisted, *by_uuid.values()]
    objections.sort(key=lambda objection: objection.result is not result)  # the decisive objections first
    summary = _failure_summary(request, qualified, len(by_uuid), labels) if labels else ""
    reason = ": ".join(filter(None, (summary, in_one_line(objections))))
    return GateAnswer(result, reason, tuple(objections))


def _failure_summary(
    request: PickRequest, qualified: Sequence[DeviceState], objection_count: int, labels: dict[str, str]
) -> str:
    if len(qualified) < request.wanted:
        summary = f"{count(request.wanted, 'GPU')} wanted, and {len(qualified)} of {len(labels)} can be had"
        if len(qualified) + objection_count < len(labels):
            summary += " together (the others share memory with these, or are of another vendor or kind)"
        return summary
    if not _possible_sets(qualified, request.wanted):
        return f"no {request.wanted} free GPUs are next to each other, which their mask requires"
    free = [f"{labels[state.device.uuid]} has {format_size(_free_bytes(state))}" for state in qualified]
    summary = f"no {request.wanted} GPUs have free memory within a balance of {request.balance:g}"
    return f"{summary} ({listing(free, most=8)})"
