"""Describes the order in which each process ran its tests, and how much time can shift when it changes.

A shared cost, such as the memory of a cached model or the time of a warm-up, is charged to the first test in
each process that needs it. A *step* (a test, or the setup of a shared fixture) can therefore cost more than
before without any code change. The cost comes from the *displaced* steps: the steps that preceded it in its
process in the earlier run, but do not precede it in the new run.

This holds for any order and any number of workers or shards. A newly added test can only take over a shared
cost, so it never raises another step's cost. A *turn* is a position in a shard's run order.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from heapq import nlargest
from itertools import groupby, islice, zip_longest
from math import inf
from typing import Literal, NamedTuple

from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

_MAX_TRACKED_STEPS = 200  # Only this many of a process's slowest steps are considered.
# At most this many setups are assumed to move to one test: a warm-up and two shared fixtures.
_MAX_MOVED_SETUPS = 3


class OrderStep(NamedTuple):
    """A test or a shared fixture's setup, which ran at some turn between `first_turn` and `last_turn`.

    The figures are the costs charged to the step. An unmeasured figure is 0, so it cannot excuse any growth.
    """

    first_turn: float
    last_turn: float
    duration_s: float
    own_bytes: int
    kept_bytes: int
    # The part of `kept_bytes` that survived garbage collection at the end. None if unknown.
    lasting_bytes: int | None
    is_fixture: bool
    tensors: Counter[int] | None  # How many tensors of each size it left allocated. None if unknown.
    released_bytes: int  # The memory of earlier steps that it freed, as a cache does on eviction.

    @property
    def is_test_with_turn(self) -> bool:
        """Whether the step is a test whose position in the order is known."""
        return self.first_turn == self.last_turn  # For a fixture, the two turns always differ.

    @property
    def listed_bytes(self) -> int:
        """The size of `tensors`. Unlike kept memory, it includes garbage and replacements."""
        return bytes_of(self.tensors) if self.tensors else 0


class ProcessOrder:
    """The tests and fixtures that one process ran, and their order.

    In methods that take `now`, `self` is a process of the earlier run and `now` is a process of the new run.
    In their docstrings and comments, "here" means in `self`.
    """

    def __init__(self, steps: Mapping[str, OrderStep], *, knows_kept_memory: bool) -> None:
        self.steps = steps
        # False for data from an earlier release, which did not measure kept memory.
        self.knows_kept_memory = knows_kept_memory
        self._last_same_turns: dict[ProcessOrder, float] = {}
        self._excesses_bytes: dict[ProcessOrder, int] = {}

    @cached_property
    def sequence(self) -> list[str]:
        """The names of the tests whose turn is known, in run order."""
        names = [name for name, step in self.steps.items() if step.is_test_with_turn]
        return sorted(names, key=lambda name: self.steps[name].first_turn)

    @cached_property
    def keepers(self) -> list[str]:
        """The names of the steps that kept or replaced memory, largest amount first."""
        sizes_bytes = {
            name: max(step.kept_bytes, step.listed_bytes)
            for name, step in self.steps.items()
            if step.kept_bytes or step.tensors
        }
        return sorted(filter(sizes_bytes.get, sizes_bytes), key=lambda name: -sizes_bytes[name])

    @cached_property
    def releasers(self) -> list[OrderStep]:
        """The steps that freed a notable amount of earlier steps' memory."""
        return [step for step in self.steps.values() if step.released_bytes > MEMORY_NOISE_BYTES]

    @cached_property
    def files(self) -> set[str]:
        """The files that contain the tests in `sequence`."""
        return set(map(_file_of, self.sequence))

    @cached_property
    def slowest(self) -> list[str]:
        """The names of the slowest steps, slowest first."""
        return nlargest(_MAX_TRACKED_STEPS, self.steps, key=lambda name: self.steps[name].duration_s)

    def kept_bytes(self, name: str) -> int:
        """Returns the memory that a step kept, or 0 if the step did not run in this process."""
        return self.steps[name].kept_bytes if name in self.steps else 0

    def released_until_bytes(self, last: OrderStep) -> int:
        """Returns how much of earlier steps' memory the process may have freed by the end of a step."""
        return sum(step.released_bytes for step in self.releasers if step.first_turn <= last.last_turn)

    def excess_kept_bytes(self, now: "ProcessOrder") -> int:
        """Returns how much more all the steps of `now` keep than those among them kept here."""
        if now not in self._excesses_bytes:
            now_bytes = sum(map(now.kept_bytes, now.keepers))
            earlier_bytes = sum(self.kept_bytes(name) for name in self.keepers if name in now.steps)
            self._excesses_bytes[now] = max(0, now_bytes - earlier_bytes)
        return self._excesses_bytes[now]

    def movable_s(self, name: str, now: "ProcessOrder") -> float:
        """Returns how much longer the test `name` may take in the process `now` than it did here."""
        displaced = islice(self.displaced(name, now, self.slowest), _MAX_MOVED_SETUPS)
        time_s = sum(self.steps[other].duration_s for other in displaced)
        # Class and module fixtures are set up in the first test, and torn down in the last test, of each
        # block of consecutive tests from that class or file. A test that is newly first or last pays for
        # that.
        is_newly_at_an_edge = now._block_edges.get(name, set()) - self._block_edges.get(name, set())
        if is_newly_at_an_edge:
            time_s += self._longest_block_edge_by_file_s.get(_file_of(name), 0)
        return time_s

    def displaced(self, name: str, now: "ProcessOrder", among: Iterable[str]) -> Iterator[str]:
        """Yields the steps in `among` that may have preceded `name` here, but may not precede it in `now`."""
        if self.is_same_until(name, now):
            return
        for other in among:
            if self.may_precede(other, name) and not now._surely_precedes(other, name):
                yield other

    def may_precede(self, other: str, name: str) -> bool:
        """Whether the step `other` may have run before the step `name`."""
        return other != name and self.steps[other].first_turn < self.steps[name].last_turn

    def _surely_precedes(self, other: str, name: str) -> bool:
        return other in self.steps and self.steps[other].last_turn < self.steps[name].first_turn

    def is_same_until(self, name: str, now: "ProcessOrder") -> bool:
        """Whether both processes ran the same tests in the same order, up to step `name`."""
        if now not in self._last_same_turns:
            self._last_same_turns[now] = self._last_same_turn(now)
        return self.steps[name].last_turn <= self._last_same_turns[now]

    def _last_same_turn(self, now: "ProcessOrder") -> float:
        """Returns the last turn up to which both orders match: -inf if none does, and inf if all do."""
        turn = -inf
        # If a test with an unknown turn is missing from `now`, no turn is known to match. That test may have
        # run first, with fixtures that loaded a model.
        missing = (self.steps[name] for name in self.steps if name not in now.steps)
        if not all(step.is_fixture or step.is_test_with_turn for step in missing):
            return turn
        for name, other in zip_longest(self.sequence, now.sequence):
            if name != other:
                return turn
            turn = self.steps[name].first_turn
        return inf if self.sequence else turn

    @cached_property
    def _block_edges(self) -> dict[str, set[Literal["first", "last"]]]:
        """The tests that are "first" or "last" in a block of consecutive tests from one class or file."""
        edges: dict[str, set[Literal["first", "last"]]] = {}
        for _, names in groupby(self.sequence, key=scope_of):
            block = list(names)
            edges.setdefault(block[0], set()).add("first")
            edges.setdefault(block[-1], set()).add("last")
        return edges

    @cached_property
    def _longest_block_edge_by_file_s(self) -> dict[str, float]:
        """For each file, the longest duration of a test that may include a fixture's setup or teardown."""
        longest_s: dict[str, float] = {}
        for name in self._block_edges:
            file = _file_of(name)
            longest_s[file] = max(longest_s.get(file, 0), self.steps[name].duration_s)
        return longest_s


def processes_that_ran(name: str, processes: Sequence[ProcessOrder]) -> list[ProcessOrder]:
    """Returns the processes that ran the named test, or set up the named fixture."""
    return [process for process in processes if name in process.steps]


def bytes_of(tensors: Counter[int]) -> int:
    """Returns the total size of tensors that are counted by size."""
    return sum(size_bytes * number for size_bytes, number in tensors.items())


def _file_of(name: str) -> str:
    return name.partition("::")[0]


def scope_of(name: str) -> str:
    """Returns the class or file that contains a test or fixture. Empty for a session-scoped fixture."""
    function = name.partition("[")[0]
    return function.rpartition("::")[0]
