"""The three figures of one test on one device, from its framework's counters and the driver's readings.

    own  = the counters' own memory + what the test took beside the allocator and gave back
    need = the counters' peak in a process of its own + the context + all that it used beside the allocator
    held = the counters' reserved peak + all that its process and subprocesses had outside the allocator

Own memory says what changed. The need is the least that the test takes, and what was held is known to be
enough, since the cache and its fragments are in it.
"""

from typing import NamedTuple

from ci_gpu.model.records import Counters
from ci_gpu.report.types import NeedBasis
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES, MOST_CONTEXT_BYTES


class Sighting(NamedTuple):
    """What the driver's readings show of a test's process on one device, beside its allocator."""

    context_bytes: int = 0  # what it would have outside the allocator on its own; 0 if that was not read
    outside_bytes: int = MOST_CONTEXT_BYTES  # the most that it had there, with what earlier tests took
    passing_bytes: int = 0  # taken by the test's subprocesses or by other libraries, and given back
    lasting_bytes: int = 0  # of servers that the test left running, or whose shared fixtures it asks for
    others_bytes: int = 0  # of other servers that its process has, or may have
    tree_bytes: int | None = None  # the highest reading of its process with the test's subprocesses


class Estimate(NamedTuple):
    """A test's memory on one device. What is not known is None."""

    own_bytes: int | None = None
    kept_bytes: int | None = None
    need_bytes: int | None = None
    basis: NeedBasis | None = None
    held_bytes: int | None = None
    most_need_bytes: int | None = None  # where the need is unknown, since an earlier peak hides it


def estimate(counters: Counters, seen: Sighting, refused_peak_bytes: int | None = None) -> Estimate:
    """The figures of a test. `refused_peak_bytes` is what it had and asked for, if it ran out of memory."""
    sampled_bytes = seen.passing_bytes + seen.lasting_bytes
    own_bytes = None if counters.own_bytes is None else counters.own_bytes + seen.passing_bytes
    held_bytes = None
    if counters.most_reserved_bytes is not None:
        held_bytes = counters.most_reserved_bytes + seen.outside_bytes + sampled_bytes + seen.others_bytes
    figures = Estimate(own_bytes, counters.kept_bytes, held_bytes=held_bytes)

    live_bytes = _live_peak_bytes(counters)
    if refused_peak_bytes is not None:
        live_bytes = max(live_bytes or 0, refused_peak_bytes)
        return figures._replace(
            need_bytes=live_bytes + seen.context_bytes + sampled_bytes, basis="lower_bound"
        )
    if live_bytes is None:
        most_bytes = (counters.most_peak_bytes or 0) + seen.outside_bytes + sampled_bytes
        return figures._replace(most_need_bytes=most_bytes)

    need_bytes = live_bytes + seen.context_bytes if counters.is_used else 0
    if sampled_bytes:
        together_bytes = need_bytes + sampled_bytes
        if seen.tree_bytes is not None:  # the peaks may have come one after another
            together_bytes = max(need_bytes, min(together_bytes, seen.tree_bytes))
        return figures._replace(need_bytes=together_bytes, basis="sampled")
    return figures._replace(need_bytes=need_bytes, basis=_basis(counters, seen))


def _live_peak_bytes(counters: Counters) -> int | None:
    if counters.alone_peak_bytes is None:  # a recording from before tests had their own memory
        return max(0, counters.least_peak_bytes - counters.inherited_bytes)
    return None if counters.own_bytes is None else counters.alone_peak_bytes


def _basis(counters: Counters, seen: Sighting) -> NeedBasis:
    """A test may use what an earlier one loaded, and would then have to load that itself."""
    if not counters.is_used:
        return "lower_bound" if counters.start_bytes or seen.others_bytes else "exact"
    if counters.most_peak_bytes is None:
        return "lower_bound"
    doubt_bytes = counters.inherited_bytes + seen.others_bytes + seen.outside_bytes - seen.context_bytes
    doubt_bytes += counters.most_peak_bytes - counters.least_peak_bytes
    return "exact" if doubt_bytes <= EXACT_WITHIN_BYTES else "lower_bound"


def sampled(size_bytes: int) -> Estimate:
    """The figures of a device on which the test's process has no counters, from its highest reading."""
    return Estimate(need_bytes=size_bytes, basis="sampled", held_bytes=size_bytes)
