"""Matches tests whose ids contain an object's memory address, and so differ from run to run."""

import re
from collections.abc import Mapping
from itertools import chain

from ci_gpu.baseline.figures import Figures, memory_field, unknown_lowest
from ci_gpu.baseline.many_tests import tests_by_name
from ci_gpu.inprocess.ids import NO_ADDRESS, without_addresses

_RANK_SUFFIX = re.compile(r" \(\d+ of \d+\)$")


def shared_id(name: str) -> str:
    """Returns a test's id without object addresses, and without a rank suffix from `with_stable_names`."""
    if NO_ADDRESS in name:
        name = _RANK_SUFFIX.sub("", name)
    return without_addresses(name)


def with_stable_names(tests: Mapping[str, Figures]) -> Mapping[str, Figures]:
    """Returns one run's tests under names that stay the same from run to run.

    Several ids may become identical once their addresses are removed. Such tests are matched across runs by
    rank: the largest memory with the largest memory and, separately, the longest time with the longest time.
    Every test but the first gets a suffix such as "(2 of 3)", so it matches only while the number of tests
    with that id stays the same.
    """
    with_address = {test_id: tests[test_id] for test_id in tests if without_addresses(test_id) != test_id}
    if not with_address:
        return tests
    groups: dict[str, list[Figures]] = {}
    for test_id, test in with_address.items():
        groups.setdefault(shared_id(test_id), []).append(test)
    renamed = {}
    for name, group in groups.items():
        group.sort(key=_memory_sort_key, reverse=True)
        durations_s = sorted((test.duration_s for test in group), key=unknown_lowest, reverse=True)
        for rank, (test, duration_s) in enumerate(zip(group, durations_s, strict=True), start=1):
            suffix = f" ({rank} of {len(group)})" if rank > 1 else ""
            renamed[name + suffix] = test._replace(duration_s=duration_s)
    # A new name may also be the id of a test without an address, whose place it then takes.
    in_place = ((name, renamed.get(name, test)) for name, test in tests.items() if name not in with_address)
    added = ((name, test) for name, test in renamed.items() if name in with_address or name not in tests)
    return tests_by_name(chain(in_place, added), len(tests))


def _memory_sort_key(test: Figures) -> tuple[float, float]:
    return unknown_lowest(getattr(test, memory_field(test))), unknown_lowest(test.memory_need_bytes)
