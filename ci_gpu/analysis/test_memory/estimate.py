"""The formula for a test's memory on one device, and how the devices' figures make the test's.

    own  = the counters' own memory + what the test took outside the allocator and gave back
    need = the counters' peak in a process of its own + the context + all it used outside the allocator
    held = the counters' reserved peak, in the test or in the set-up of a shared fixture that it asks for,
           + all that its process and subprocesses had outside the allocator

Own memory says what changed. The need is the least that the test takes. What was held is known to be
enough, since the cache and its fragments are in it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ci_gpu.analysis.figures import lower_bound
from ci_gpu.model.meters import highest
from ci_gpu.model.records import Counters
from ci_gpu.report.compact_list import replaced
from ci_gpu.report.types import NeedBasis, TestReport
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES, MOST_CONTEXT_BYTES


class OutsideAllocator(NamedTuple):
    """The device memory of a test's process and its subprocesses that the allocator's counters do not show.

    A "server" is any subprocess that outlives the test or fixture that started it.
    """

    context_bytes: int = 0  # the context that the process would have with only this test; 0 if unknown
    # The most that the process held outside the allocator, including what earlier tests added.
    process_bytes: int = MOST_CONTEXT_BYTES
    temporary_bytes: int = 0  # allocated and freed again by the test's subprocesses or by other libraries
    # Held by servers that the test left running, or that its shared fixtures started.
    own_servers_bytes: int = 0
    other_servers_bytes: int = 0  # held by other servers that belong, or may belong, to the test's process
    tree_peak_bytes: int | None = None  # the highest reading of the process plus the test's subprocesses

    @property
    def sampled_bytes(self) -> int:
        """The part that the test itself caused, which only sampling can show."""
        return self.temporary_bytes + self.own_servers_bytes

    @property
    def total_bytes(self) -> int:
        """All the memory outside the allocator."""
        return self.process_bytes + self.sampled_bytes + self.other_servers_bytes


class MemoryEstimate(NamedTuple):
    """A test's memory on one device. Unknown figures are None."""

    uuid: str | None = None
    own_bytes: int | None = None
    kept_bytes: int | None = None
    need_bytes: int | None = None
    basis: NeedBasis | None = None
    held_bytes: int | None = None
    # An upper bound on the need, set only if an earlier peak hides the need.
    most_need_bytes: int | None = None
    unread_context_bytes: int = 0  # the most that the need may lack, for contexts that no reading has sized


def estimate(
    uuid: str | None, counters: Counters, outside: OutsideAllocator, oom_need_bytes: int | None = None
) -> MemoryEstimate:
    """Estimates a test's memory on one device from its counters.

    If the test ran out of memory, `oom_need_bytes` is what it had allocated plus what it requested.
    """
    figures = MemoryEstimate(uuid, kept_bytes=counters.kept_bytes)
    if counters.own_bytes is not None:
        figures = figures._replace(own_bytes=counters.own_bytes + outside.temporary_bytes)
    if counters.most_reserved_bytes is not None:
        reserved_bytes = max(counters.most_reserved_bytes, counters.set_up_reserved_bytes)
        figures = figures._replace(held_bytes=reserved_bytes + outside.total_bytes)

    live_bytes = _live_peak_bytes(counters)
    if oom_need_bytes is not None:
        live_bytes = max(lower_bound(live_bytes), oom_need_bytes)
        need_bytes = live_bytes + outside.context_bytes + outside.sampled_bytes
        return figures._replace(need_bytes=need_bytes, basis="lower_bound")
    if live_bytes is None:
        most_bytes = lower_bound(counters.most_peak_bytes) + outside.process_bytes + outside.sampled_bytes
        return figures._replace(most_need_bytes=most_bytes)

    if counters.is_used and not outside.context_bytes:
        figures = figures._replace(unread_context_bytes=MOST_CONTEXT_BYTES)
    need_bytes = live_bytes + outside.context_bytes if counters.is_used else 0
    if not outside.sampled_bytes:
        return figures._replace(need_bytes=need_bytes, basis=_basis(counters, outside))
    together_bytes = need_bytes + outside.sampled_bytes
    # The peaks may not have coincided, so cap their sum at the highest reading.
    if outside.tree_peak_bytes is not None:
        together_bytes = max(need_bytes, min(together_bytes, outside.tree_peak_bytes))
    return figures._replace(need_bytes=together_bytes, basis="sampled")


def _live_peak_bytes(counters: Counters) -> int | None:
    """The test's peak live memory if it ran in its own process. None if an earlier peak hides that."""
    if counters.alone_peak_bytes is None:  # older recordings lack this counter
        return max(0, counters.least_peak_bytes - counters.inherited_bytes)
    return None if counters.own_bytes is None else counters.alone_peak_bytes


def _basis(counters: Counters, outside: OutsideAllocator) -> NeedBasis:
    """Says whether a need is exact or a lower bound.

    A test may use memory that an earlier test loaded, which it would have to load itself if it ran alone.
    """
    if not counters.is_used:
        return "lower_bound" if counters.start_bytes + outside.other_servers_bytes else "exact"
    if counters.most_peak_bytes is None:
        return "lower_bound"
    doubt_bytes = counters.inherited_bytes + outside.total_bytes - outside.context_bytes
    doubt_bytes += counters.most_peak_bytes - counters.least_peak_bytes
    return "exact" if doubt_bytes <= EXACT_WITHIN_BYTES else "lower_bound"


def sampled(uuid: str | None, peak_bytes: int) -> MemoryEstimate:
    """Estimates a test's memory from the highest reading, for a device on which it has no counters."""
    return MemoryEstimate(uuid, need_bytes=peak_bytes, basis="sampled", held_bytes=peak_bytes)


def _with_sole_estimate(report: TestReport, device: MemoryEstimate) -> TestReport:
    """A fast path for a test on one device, which saves comparing the devices' figures."""
    is_need_known = device.most_need_bytes is None
    return replaced(
        report,
        memory_own_bytes=device.own_bytes,
        memory_kept_bytes=device.kept_bytes,
        memory_need_bytes=device.need_bytes if is_need_known else None,
        memory_need_basis=device.basis if is_need_known else None,
        most_need_bytes=None if is_need_known else highest(device.need_bytes, device.most_need_bytes),
        unread_context_bytes=device.unread_context_bytes,
        memory_held_bytes=device.held_bytes,
    )


def with_estimates(report: TestReport, estimates: Sequence[MemoryEstimate]) -> TestReport:
    """Fills in a report's memory figures from the estimates for each device.

    Each figure is the largest of any device. Own memory and need are unknown if they are unknown on any
    device.
    """
    if len(estimates) == 1 and estimates[0].uuid == report.uuid:
        return _with_sole_estimate(report, estimates[0])
    used = [device for device in estimates if device.need_bytes != 0]
    needs_bytes: dict[str, int] = {}
    held_bytes: dict[str, int] = {}
    for device in used:
        if device.uuid is None:
            continue
        if device.need_bytes:
            needs_bytes[device.uuid] = max(device.need_bytes, needs_bytes.get(device.uuid, 0))
        if device.held_bytes is not None:
            held_bytes[device.uuid] = max(device.held_bytes, held_bytes.get(device.uuid, 0))
    # Own memory is unknown on a device that only a subprocess used. The need then represents the test.
    is_own_known = all(device.own_bytes is not None for device in used)
    fullest = max(estimates, key=lambda device: (lower_bound(device.need_bytes), device.basis != "exact"))
    most_need_bytes = highest(*(device.most_need_bytes for device in estimates))
    is_need_known = most_need_bytes is None
    return replaced(
        report,
        memory_own_bytes=highest(*(device.own_bytes for device in estimates)) if is_own_known else None,
        memory_kept_bytes=highest(*(device.kept_bytes for device in estimates)),
        memory_need_bytes=fullest.need_bytes if is_need_known else None,
        memory_need_basis=fullest.basis if is_need_known else None,
        most_need_bytes=None if is_need_known else highest(fullest.need_bytes, most_need_bytes),
        unread_context_bytes=max(device.unread_context_bytes for device in estimates),
        memory_held_bytes=highest(*(device.held_bytes for device in used or estimates)),
        memory_needs_bytes=needs_bytes if needs_bytes.keys() - {report.uuid} else None,
        memory_held_by_uuid=held_bytes if held_bytes.keys() - {report.uuid} else None,
    )
