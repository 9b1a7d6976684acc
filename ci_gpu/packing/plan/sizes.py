"""Assigns each test to the smallest GPU size known to fit it, or gives the reason why it cannot move.

A test fits by what its process held. It goes to `no-gpu` only if its process had no GPU memory allocated, so
even cuBLAS's workspace from an earlier test keeps it out of that group.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from ci_gpu.baseline.expectations import Expectation
from ci_gpu.baseline.history import Shard
from ci_gpu.inprocess.groups import REST
from ci_gpu.model.cards import Size
from ci_gpu.model.meters import known
from ci_gpu.packing.feed import with_headroom
from ci_gpu.packing.plan.kept import kept_by_others_bytes
from ci_gpu.packing.plan.loading import loading_peaks_bytes

NO_GPU = "no-gpu"
# Matches ids such as `test_add[cuda]` and `TestOpsCUDA`. Suites often generate such tests only when a GPU is
# present.
_GPU_WORDS = re.compile("cuda|gpu|xpu|rocm", re.IGNORECASE)

Reason = Literal[
    "keep_option",
    "expected_failure",
    "several_gpus",
    "several_ranks",
    "unmeasured",
    "old_baseline",
    "too_large",
    "cache",
    "kept_by_others",
    "loading",
    "subprocess",
    "skipped_subtest",
    "names_a_gpu",
]
"""Why a test stays in the group `rest`, which runs on the job's current devices."""


class Division(NamedTuple):
    """A job's tests, divided by the size of GPU that they need."""

    tests_by_group: Mapping[str, Sequence[str]]  # Ordered from the smallest group to `rest`.
    rest_reasons: Mapping[str, Reason]  # For each test in `rest`, why it cannot move.
    # The number of tests that might fit a smaller GPU if they were measured with an emptied cache.
    overestimated_count: int


def divide(
    tests: Mapping[str, Expectation], history: Sequence[Shard], sizes: Sequence[Size], keep: Sequence[str]
) -> Division:
    """Assigns each test to the smallest group known to fit it, and the remaining tests to `rest`.

    A test whose id contains any string in `keep` stays in `rest`.
    """
    reasons: dict[str, Reason] = {}  # For each test not yet assigned to a group, the reason.
    groups: dict[str, list[str]] = {NO_GPU: []}
    unplaced: dict[str, Expectation] = {}
    for name, test in tests.items():
        if reason := _reason_to_stay(name, test, keep):
            reasons[name] = reason
        elif test.uses_gpu is False:
            groups[NO_GPU].append(name)
        else:
            unplaced[name] = test
            reasons[name] = "too_large"
    overestimated = set()
    loading_bytes = loading_peaks_bytes(unplaced, history)
    for size in sorted(sizes, key=lambda size: size.usable_bytes):
        candidates = {name: test for name, test in unplaced.items() if _fits(_enough_bytes(test), size)}
        others_bytes = kept_by_others_bytes(candidates, history)
        groups[size.label] = []
        for name, test in list(unplaced.items()):
            if name not in candidates:
                if _might_fit_without_cache(test, size):
                    reasons[name] = "cache"
                    overestimated.add(name)
            elif not _fits(loading_bytes.get(name, 0), size):
                reasons[name] = "loading"
            elif _fits(_enough_bytes(test) + others_bytes[name], size):
                groups[size.label].append(name)
                del unplaced[name]
                del reasons[name]
            else:
                reasons[name] = "kept_by_others"
    groups[REST] = sorted(reasons)
    return Division(groups, dict(sorted(reasons.items())), len(overestimated))


def _reason_to_stay(name: str, test: Expectation, keep: Sequence[str]) -> Reason | None:
    """Returns why a test must stay in `rest` regardless of the available sizes, or None if it may move."""
    if any(text in name for text in keep):
        return "keep_option"
    if not test.has_passed:  # An expected failure would hide an out-of-memory error or a missing GPU.
        return "expected_failure"
    if test.held_basis == "live":  # Format 1 recorded neither held memory nor test outcomes.
        return "old_baseline"
    if test.has_ranks:  # Even a test that allocates nothing needs its ranks' devices to start.
        return "several_ranks"
    if test.unseen_work:
        return "subprocess" if test.unseen_work == "subprocess" else "skipped_subtest"
    if test.uses_gpu is False:
        return "names_a_gpu" if _GPU_WORDS.search(name) else None
    if not test.held_bytes or not any(test.held_bytes):
        return "unmeasured"
    if any(test.held_bytes[1:]):
        return "several_gpus"
    return None


def _might_fit_without_cache(test: Expectation, size: Size) -> bool:
    """Whether the test's need fits the size, and its held memory includes earlier tests' cache."""
    if test.held_basis != "used_cache" or not test.need_bytes:
        return False
    return _fits(test.need_bytes, size)


def _enough_bytes(test: Expectation) -> int:
    """Returns the larger of a test's held memory and its need.

    Held memory is always known here, because `_reason_to_stay` has excluded the unmeasured tests.
    """
    assert test.held_bytes
    return max(known([*test.held_bytes, test.need_bytes]))


def _fits(size_bytes: int, size: Size) -> bool:
    return with_headroom(size_bytes) <= size.usable_bytes
