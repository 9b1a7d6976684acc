"""Matches tests whose ids hold an object's address, and so differ from run to run."""

import re
from collections.abc import Mapping

from ci_gpu.baseline.figures import Figures

_NO_ADDRESS = "0x..."
_ADDRESS = re.compile(
    r"""(?<=\bat[ ])0x[0-9a-fA-F]{6,16}\b  # <Config object at 0x7f3a2c1d0e50>
    | (?<![0-9a-zA-Z])0x[0-9a-f]{12}\b  # a pointer by itself
    | (?<=\bid=')[0-9]{9,20}(?='>)  # <Mock id='139887531232848'>""",
    re.VERBOSE,
)
_PLACE = re.compile(r" \(\d+ of \d+\)$")


def has_address(test_id: str) -> bool:
    """Whether the id will be another in the next run."""
    return ("0x" in test_id or "id='" in test_id) and _ADDRESS.search(test_id) is not None


def shared_id(name: str) -> str:
    """The id without its addresses. It also takes a name that `matchable` gave."""
    if _NO_ADDRESS in name:
        name = _PLACE.sub("", name)
    return _ADDRESS.sub(_NO_ADDRESS, name) if has_address(name) else name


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
    return test.memory_need_bytes or test.memory_peak_bytes or 0, test.sure_need_bytes or 0
