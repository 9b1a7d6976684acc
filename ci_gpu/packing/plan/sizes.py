"""Puts each test into the smallest group that is known to be enough for it, or says why it stays."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from ci_gpu.baseline.expectations import Expectation
from ci_gpu.baseline.history import Shard
from ci_gpu.inprocess.groups import REST
from ci_gpu.model.cards import Size
from ci_gpu.packing.feed import with_headroom
from ci_gpu.packing.plan.kept import kept_by_others_bytes

NO_GPU = "no-gpu"

Reason = Literal[
    "keep_option",
    "expected_failure",
    "several_gpus",
    "unmeasured",
    "old_baseline",
    "too_large",
    "cache",
    "kept_by_others",
]
"""Why a test stays in `rest`."""


class Division(NamedTuple):
    """A job's tests by size."""

    tests_by_group: Mapping[str, Sequence[str]]  # from the smallest group to `rest`
    rest_reasons: Mapping[str, Reason]  # by test
    loose_count: int  # tests that might fit a smaller size, if they were measured from an emptied cache


def divide(
    tests: Mapping[str, Expectation], history: Sequence[Shard], sizes: Sequence[Size], keep: Sequence[str]
) -> Division:
    """A test whose id contains one of the texts in `keep` stays in `rest`."""
    reasons = {name: reason for name, test in tests.items() if (reason := _reason_to_stay(name, test, keep))}
    groups = {
        NO_GPU: [name for name, test in tests.items() if test.uses_gpu is False and name not in reasons]
    }
    waiting = {
        name: test for name, test in tests.items() if test.uses_gpu is not False and name not in reasons
    }
    reasons |= dict.fromkeys(waiting, "too_large")
    loose = set()
    for size in sorted(sizes, key=lambda size: size.usable_bytes):
        candidates = {name: test for name, test in waiting.items() if _fits(_held_bytes(test), size)}
        others_bytes = kept_by_others_bytes(candidates, history)
        groups[size.label] = []
        for name, test in list(waiting.items()):
            if name in candidates and _fits(_held_bytes(test) + others_bytes[name], size):
                groups[size.label].append(name)
                del waiting[name]
                del reasons[name]
            elif name in candidates:
                reasons[name] = "kept_by_others"
            elif test.held_basis == "used_cache" and test.need_bytes and _fits(test.need_bytes, size):
                reasons[name] = "cache"
                loose.add(name)
    groups[REST] = sorted(reasons)
    return Division(groups, dict(sorted(reasons.items())), len(loose))


def _reason_to_stay(name: str, test: Expectation, keep: Sequence[str]) -> Reason | None:
    """The reason that holds whatever the sizes are."""
    if any(text in name for text in keep):
        return "keep_option"
    if not test.has_passed:  # it would hide a lack of memory or of a GPU
        return "expected_failure"
    if test.uses_gpu is False:
        return None
    if not test.held_bytes or not any(test.held_bytes):
        return "unmeasured"
    if any(test.held_bytes[1:]):
        return "several_gpus"
    if test.held_basis == "live":
        return "old_baseline"
    return None


def _held_bytes(test: Expectation) -> int:
    return max(test.held_bytes or (0,))


def _fits(size_bytes: int, size: Size) -> bool:
    return with_headroom(size_bytes) <= size.usable_bytes
