"""Detects when too little was compared for a result of "no change" to be meaningful."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ci_gpu.baseline.comparing.change import Change
from ci_gpu.baseline.figures import Figures
from ci_gpu.model.phrasing import count, quoted


class TestCount(NamedTuple):
    """A number of tests, and how many of them use the GPU."""

    total: int
    on_gpu: int


def count_tests(tests: Iterable[Figures]) -> TestCount:
    """Counts all tests, and the tests that use the GPU."""
    uses_gpu = [test.uses_gpu for test in tests]
    return TestCount(len(uses_gpu), sum(uses_gpu))


def too_few_compared(tests: Sequence[Change], expected: TestCount, *, is_shard: bool) -> Iterator[str]:
    """Yields a message if too few of the `expected` tests could be compared.

    GPU tests are also checked separately, since a large number of CPU tests could hide their disappearance.
    """
    if not expected.total:
        return
    compared = count_tests(test.sides()[0] for test in tests if test.is_in_both)
    new = count_tests(test.sides()[1] for test in tests if not test.base)
    may_be_redistributed = is_shard and compared.total > 0
    for noun, compared_count, new_count, expected_count in (
        ("test", compared.total, new.total, expected.total),
        ("GPU test", compared.on_gpu, new.on_gpu, expected.on_gpu),
    ):
        # Tests move between shards, so a shard may have fewer tests than before. That is suspicious only if
        # new tests outnumber the compared tests.
        if may_be_redistributed and new_count <= compared_count:
            continue
        if 2 * compared_count < expected_count:
            cause = "renamed" if new_count else "removed, or not run"
            yield (
                f"only {compared_count:,} of {count(expected_count, 'earlier ' + noun)} could be compared; "
                f"the others may have been {cause}"
            )
            return
    if new.on_gpu and not compared.on_gpu:
        yield "no test that uses the GPU has an earlier figure to be compared with"


def hidden_own_memory(tests: Iterable[Change]) -> list[str]:
    """Returns a message if some tests allocated memory, but either run's counters missed the amount."""
    names = [test.name for test in tests if test.is_in_both and _is_memory_hidden(test)]
    if not names:
        return []
    return [
        f"the own memory of {first_and_others(names)} is hidden by an earlier peak; "
        "with PyTorch, run both sides without --no-torch-peak"
    ]


def first_and_others(names: Sequence[str]) -> str:
    """Formats test names as in '"test_a" and 2 other tests'."""
    if len(names) == 1:
        return quoted(names[0])
    return f"{quoted(names[0])} and {count(len(names) - 1, 'other test')}"


def describe_skipped(names: Collection[str], where: str) -> str:
    """Says how many GPU tests were skipped. `where` names the earlier runs, as in "on main"."""
    if len(names) == 1:
        return f"1 test that uses the GPU {where} was skipped"
    return f"{len(names):,} tests that use the GPU {where} were skipped"


def _is_memory_hidden(test: Change) -> bool:
    is_hidden = any(side.is_hidden_by_earlier_peak for side in test.sides())
    return is_hidden and test.move("memory_bytes") is None
