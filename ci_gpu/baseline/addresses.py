"""Matches tests whose ids hold an object's address, and so differ from run to run."""

import re
from collections.abc import Mapping

from ci_gpu.baseline.change import memory_field
from ci_gpu.baseline.figures import Figures
from ci_gpu.inprocess.ids import NO_ADDRESS, without_addresses

_PLACE = re.compile(r" \(\d+ of \d+\)$")


def has_address(test_id: str) -> bool:
    """Whether the id will be another in the next run."""
    return without_addresses(test_id) != test_id


def shared_id(name: str) -> str:
    """The id without its addresses. It also takes a name that `matchable` gave."""
    if NO_ADDRESS in name:
        name = _PLACE.sub("", name)
    return without_addresses(name)


def matchable(tests: Mapping[str, Figures]) -> dict[str, Figures]:
    """One run's tests, under names that the next run will have too.

    Neither an address nor the order of running says which test is which. So among tests whose ids
    coincide, the heaviest is set against the heaviest and the slowest against the slowest. The others
    have their number in their names, and are matched only while that stays the same.
    """
    named: dict[str, Figures] = {}
    groups: dict[str, list[Figures]] = {}
    for test_id, figures in tests.items():
        if has_address(test_id):
            groups.setdefault(shared_id(test_id), []).append(figures)
        else:
            named[test_id] = figures
    for name, group in groups.items():
        group.sort(key=_size_bytes, reverse=True)
        durations_s = sorted((each.duration_s for each in group), key=lambda s: s or 0, reverse=True)
        for place, (figures, duration_s) in enumerate(zip(group, durations_s, strict=True), start=1):
            suffix = f" ({place} of {len(group)})" if place > 1 else ""
            named[name + suffix] = figures._replace(duration_s=duration_s)
    return named


def _size_bytes(test: Figures) -> tuple[int, int]:
    return getattr(test, memory_field(test)) or 0, test.memory_need_bytes or 0
