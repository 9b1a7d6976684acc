"""Says when a comparison has covered too little for "no change" to mean anything."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ci_gpu.baseline.change import Change
from ci_gpu.baseline.figures import Figures
from ci_gpu.report.names import count


class TestCount(NamedTuple):
    """A number of tests, and how many of them use the GPU."""

    total: int = 0
    on_gpu: int = 0


def count_tests(tests: Iterable[Figures]) -> TestCount:
    """Counts the tests that these figures belong to."""
    uses = [figures.uses_gpu for figures in tests]
    return TestCount(len(uses), sum(uses))


def too_few_compared(
    tests: Sequence[Change], expected: TestCount, *, is_shard: bool = False
) -> Iterator[str]:
    """Why the tests of a run do not stand for the `expected` ones, if they do not.

    Tests that use the GPU are also counted by themselves, or many others could hide that they are gone.
    Tests move between shards, so a shard may have fewer than before, unless unknown ones took their place.
    """
    if not expected.total:
        return
    compared = count_tests(Figures(*test.base) for test in tests if test.base and test.new)
    unknown = count_tests(Figures(*test.new) for test in tests if test.new and not test.base)
    for noun, compared_count, unknown_count, expected_count in (
        ("test", compared.total, unknown.total, expected.total),
        ("GPU test", compared.on_gpu, unknown.on_gpu, expected.on_gpu),
    ):
        may_have_moved = is_shard and compared.total > 0 and unknown_count <= compared_count
        if 2 * compared_count < expected_count and not may_have_moved:
            cause = "renamed" if unknown_count else "removed, or not run"
            yield (
                f"only {compared_count:,} of {count(expected_count, 'earlier ' + noun)} could be compared; "
                f"the others may have been {cause}"
            )
            return
    if unknown.on_gpu and not compared.on_gpu:
        yield "no test that uses the GPU has an earlier figure to be compared with"


def describe_skipped(names: Collection[str], where: str) -> str:
    """How many GPU tests were skipped. `where` they are known to use the GPU is, say, "on main"."""
    if len(names) == 1:
        return f"1 test that uses the GPU {where} was skipped"
    return f"{len(names):,} tests that use the GPU {where} were skipped"
