"""Finds growth on one rank of a test, which the test's heaviest rank would hide."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ci_gpu.baseline.comparing.change import Change, largest_first
from ci_gpu.baseline.figures import Figures
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES


def ranks_in(tests: Mapping[str, Figures]) -> list[int]:
    """The ranks on which any of the tests ran."""
    return sorted({rank for test in tests.values() if test.ranks for rank in test.ranks})


def on_rank(tests: Mapping[str, Figures], rank: int) -> dict[str, Figures]:
    """The tests whose own memory on this rank is known, with that as their own memory."""
    found = {}
    for name, test in tests.items():
        if test.ranks and test.own_bytes_by_rank:
            own_bytes = dict(zip(test.ranks, test.own_bytes_by_rank, strict=False)).get(rank)
            if own_bytes is not None:
                found[name] = test._replace(memory_own_bytes=own_bytes)
    return found


def hidden_growth(of_ranks: Iterable[Change], of_tests: Sequence[Change]) -> Iterator[Change]:
    """Yields the growth on single ranks that no change of the whole test, or of another rank, shows."""
    grown = sorted((change for change in of_ranks if _growth_bytes(change) > 0), key=largest_first)
    if not grown:
        return
    names = {change.name for change in grown}
    shown = {change.name: [change] for change in of_tests if change.name in names}
    for change in grown:
        others = shown.setdefault(change.name, [])
        if not any(_covers(other, change) for other in others):
            others.append(change)
            yield change


def _covers(other: Change, change: Change) -> bool:
    """Whether `other` grew as much from no higher a base, and so breaks every limit that `change` does."""
    other_base_bytes, _ = other.memory_bytes()
    base_bytes, _ = change.memory_bytes()
    if other_base_bytes is None or base_bytes is None or _growth_bytes(other) <= 0:
        return False
    has_grown_as_much = _growth_bytes(other) + MEMORY_NOISE_BYTES >= _growth_bytes(change)
    return has_grown_as_much and other_base_bytes <= base_bytes + MEMORY_NOISE_BYTES


def _growth_bytes(change: Change) -> float:
    return change.without_doubt().real_growth("memory_bytes")
