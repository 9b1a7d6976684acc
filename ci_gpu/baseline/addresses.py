"""Matches tests whose ids hold an object's address, and so differ from run to run."""

import re

from ci_gpu.baseline.figures import Figures, memory_field, unknown_lowest
from ci_gpu.inprocess.ids import NO_ADDRESS, without_addresses

_RANK_SUFFIX = re.compile(r" \(\d+ of \d+\)$")


def shared_id(name: str) -> str:
    """Returns a test's id without its addresses. It also takes a name that `with_stable_names` gave."""
    if NO_ADDRESS in name:
        name = _RANK_SUFFIX.sub("", name)
    return without_addresses(name)


def with_stable_names(tests: dict[str, Figures]) -> dict[str, Figures]:
    """Returns one run's tests under names that the next run will have too.

    Without their addresses several ids may coincide, and nothing says which test is which. So the heaviest
    is set against the heaviest, and the slowest against the slowest. All but the first get their rank into
    their name, as in "(2 of 3)", and are matched only while the group keeps its size.
    """
    with_address = {test_id: test for test_id, test in tests.items() if without_addresses(test_id) != test_id}
    if not with_address:
        return tests
    groups: dict[str, list[Figures]] = {}
    for test_id, test in with_address.items():
        groups.setdefault(shared_id(test_id), []).append(test)
    named = {test_id: test for test_id, test in tests.items() if test_id not in with_address}
    for name, group in groups.items():
        group.sort(key=_weight, reverse=True)
        durations_s = sorted((test.duration_s for test in group), key=unknown_lowest, reverse=True)
        for rank, (test, duration_s) in enumerate(zip(group, durations_s, strict=True), start=1):
            suffix = f" ({rank} of {len(group)})" if rank > 1 else ""
            named[name + suffix] = test._replace(duration_s=duration_s)
    return named


def _weight(test: Figures) -> tuple[float, float]:
    return unknown_lowest(getattr(test, memory_field(test))), unknown_lowest(test.memory_need_bytes)
