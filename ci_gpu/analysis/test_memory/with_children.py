"""Adds what a test's subprocesses have reported to the estimates of the test's memory.

A subprocess counts as the driver would show it: with its cache and its context. Subprocesses are summed for
as long as they are on a device together. The readings may have seen more, such as a subprocess without the
hook, so the higher figure stands.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.test_memory.children import ChildHolding, ChildrenOfTest
from ci_gpu.analysis.test_memory.estimate import MemoryEstimate
from ci_gpu.model.meters import highest
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES, MOST_CONTEXT_BYTES


class ProcessAlone(NamedTuple):
    """The test's own process on one device, without its subprocesses."""

    estimate: MemoryEstimate = MemoryEstimate(own_bytes=0, need_bytes=0, held_bytes=0)
    context_bytes: int = 0  # 0 if unknown
    has_run_out: bool = False  # The test ran out of memory.


def with_children(
    estimates: Sequence[MemoryEstimate], alone: Mapping[str | None, ProcessAlone], children: ChildrenOfTest
) -> list[MemoryEstimate]:
    """Returns the estimate for each device. `alone` has those on which the test's process has counters."""
    by_uuid = {estimate.uuid: estimate for estimate in estimates}
    uuids = dict.fromkeys(holding.uuid for holding in children.holdings)
    results = [estimate for estimate in estimates if estimate.uuid not in uuids]
    for uuid in uuids:
        holdings = [holding for holding in children.holdings if holding.uuid == uuid]
        seen = by_uuid.get(uuid, MemoryEstimate(uuid))
        results.append(_on_device(seen, alone.get(uuid, ProcessAlone()), holdings))
    if children.has_unreported_work:
        results = [estimate._replace(own_bytes=None) for estimate in results]
    return list(map(_without_certainty, results)) if children.has_silent_child else results


def _on_device(seen: MemoryEstimate, alone: ProcessAlone, holdings: Sequence[ChildHolding]) -> MemoryEstimate:
    """Returns the estimate for one device. `seen` is the estimate without the subprocesses' reports."""
    most_context_bytes = alone.context_bytes if alone.context_bytes else MOST_CONTEXT_BYTES
    all_bytes = _most_at_once(holdings, lambda holding: _size(holding, most_context_bytes))
    held_bytes = lower_bound(alone.estimate.held_bytes) + all_bytes
    estimate = seen._replace(held_bytes=highest(seen.held_bytes, held_bytes))
    own = [holding for holding in holdings if holding.is_tests_own]
    if not own:  # The test may have used what an earlier test has started.
        return _without_certainty(estimate)
    children_bytes = _most_at_once(own, lambda holding: _size(holding, alone.context_bytes))
    estimate = estimate._replace(own_bytes=_own_bytes(seen, alone.estimate, own, held_bytes))
    if seen.most_need_bytes is not None:
        return estimate._replace(most_need_bytes=max(seen.most_need_bytes, held_bytes))
    need_bytes = max(lower_bound(seen.need_bytes), _beside_bytes(alone.estimate, own) + children_bytes)
    most_children_bytes = _most_at_once(own, lambda holding: _size(holding, most_context_bytes))
    unread_context_bytes = seen.unread_context_bytes + most_children_bytes - children_bytes
    estimate = estimate._replace(unread_context_bytes=unread_context_bytes)
    may_need_more = alone.has_run_out or any(holding.may_skip for holding in own)
    return estimate._replace(need_bytes=need_bytes, basis="lower_bound" if may_need_more else "sampled")


def _without_certainty(estimate: MemoryEstimate) -> MemoryEstimate:
    """Turns an exact need into a lower bound."""
    return estimate._replace(basis="lower_bound") if estimate.basis == "exact" else estimate


def _size(holding: ChildHolding, assumed_context_bytes: int) -> int:
    context_bytes = assumed_context_bytes if holding.context_bytes is None else holding.context_bytes
    return holding.reserved_bytes + context_bytes


def _beside_bytes(alone: MemoryEstimate, holdings: Sequence[ChildHolding]) -> int:
    """The part of the own process's need that it held while the subprocesses ran."""
    need_bytes = lower_bound(alone.need_bytes)
    sizes_bytes = [
        need_bytes if holding.beside_bytes is None else holding.beside_bytes for holding in holdings
    ]
    return min(need_bytes, max(sizes_bytes))


def _own_bytes(
    seen: MemoryEstimate, alone: MemoryEstimate, holdings: Sequence[ChildHolding], held_bytes: int
) -> int | None:
    """The own memory of the test's process plus that of the subprocesses that the test has started."""
    started = [holding for holding in holdings if holding.live_peak_bytes is not None]
    if not started or alone.own_bytes is None:
        return seen.own_bytes
    own_bytes = alone.own_bytes + _most_at_once(started, lambda holding: lower_bound(holding.live_peak_bytes))
    is_all_reported = len(started) == len(holdings) and all(holding.has_exited for holding in started)
    if is_all_reported and lower_bound(seen.need_bytes) <= held_bytes + EXACT_WITHIN_BYTES:
        return own_bytes
    return None if seen.own_bytes is None else max(seen.own_bytes, own_bytes)


def _most_at_once(holdings: Iterable[ChildHolding], size_of: Callable[[ChildHolding], int]) -> int:
    """The highest sum of the sizes of holdings that overlap in time."""
    changes = []
    for holding in holdings:
        # A holding lasts from just after its start, so the same subprocess's previous holding is over.
        start_ns = min(holding.start_ns, holding.end_ns - 1)
        changes += [(start_ns, size_of(holding)), (holding.end_ns, -size_of(holding))]
    level_bytes = 0
    most_bytes = 0
    for _, change_bytes in sorted(changes):
        level_bytes += change_bytes
        most_bytes = max(most_bytes, level_bytes)
    return most_bytes
