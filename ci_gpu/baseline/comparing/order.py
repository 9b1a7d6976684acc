"""Computes how much memory and time can shift to a test when the order of tests changes.

A shared cost, such as the memory of a cached model or the time of a warm-up, is charged to the first test in
each process that needs it. A *step* (a test, or the setup of a shared fixture) can therefore cost more than
before without any code change. The increase is limited to the earlier cost of the *displaced* steps: the
steps that preceded it in its process in the earlier run, but do not precede it in the new run.

    ceiling = the step's earlier cost + the earlier cost of the displaced steps

This bound holds for any order and any number of workers or shards. A newly added test can only take over a
shared cost, so it never raises another step's cost. A *turn* is a position in a shard's run order.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from heapq import nlargest
from itertools import groupby, islice, zip_longest
from math import inf
from typing import Literal, NamedTuple

from ci_gpu.baseline.figures import Figures
from ci_gpu.baseline.history import Shard
from ci_gpu.inprocess.constants import IMPORTS
from ci_gpu.report.reserved_names import OTHER_TESTS
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

# Only this many of a process's largest steps are tracked individually. The memory of the smaller steps counts
# as displaced whenever the order differs.
_MAX_TRACKED_STEPS = 200
# At most this many setups are assumed to move to one test: a warm-up and two shared fixtures.
_MAX_MOVED_SETUPS = 3
_ANY_TURN = (-inf, inf)  # The range of turns for a step whose position is unknown.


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

    @property
    def is_test_with_turn(self) -> bool:
        """Whether the step is a test whose position in the order is known."""
        return self.first_turn == self.last_turn  # For a fixture, the two turns always differ.

    @property
    def was_freed(self) -> bool:
        """Whether some of the step's kept memory is known to have been freed later."""
        if self.lasting_bytes is None:
            return False
        return self.lasting_bytes < self.kept_bytes - MEMORY_NOISE_BYTES


class ProcessOrder:
    """The tests and fixtures that one process ran, and their order.

    In methods that take `now`, `self` is a process of the earlier run and `now` is a process of the new run.
    In their docstrings and comments, "here" means in `self`.
    """

    def __init__(self) -> None:
        self.steps: dict[str, OrderStep] = {}
        # Stays False for data from an earlier release, which did not measure kept memory.
        self.knows_kept_memory = False
        self._last_same_turns: dict[ProcessOrder, float] = {}

    @cached_property
    def sequence(self) -> list[str]:
        """The names of the tests whose turn is known, in run order."""
        names = [name for name, step in self.steps.items() if step.is_test_with_turn]
        return sorted(names, key=lambda name: self.steps[name].first_turn)

    @cached_property
    def keepers(self) -> list[str]:
        """The names of the steps that kept memory, largest amount first."""
        names = [name for name, step in self.steps.items() if step.kept_bytes]
        return sorted(names, key=lambda name: -self.steps[name].kept_bytes)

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

    def movable_kept_bytes(self, name: str, now: "ProcessOrder") -> int:
        """Returns how much more the step `name` may keep in the process `now` than it did here."""
        moved_bytes = self._displaced_bytes(name, now) + self.reloadable_bytes(name, now)
        return moved_bytes + self.garbage_bytes(name, now)

    def garbage_bytes(self, name: str, now: "ProcessOrder") -> int:
        """Returns how much of a step's kept memory in `now` may be uncollected garbage.

        Garbage counts as own memory if it is collected during the test, and as kept memory otherwise. A drop
        in own memory can therefore explain an equal rise in kept memory.
        """
        step = self.steps[name]
        later = now.steps[name]
        lost_bytes = step.own_bytes - later.own_bytes
        if step.lasting_bytes and later.lasting_bytes:
            # Growth in lasting memory, such as a larger cached model, also lowers own memory, but is not
            # garbage.
            lost_bytes -= max(0, later.lasting_bytes - step.lasting_bytes)
        return max(0, lost_bytes)

    def reloadable_bytes(self, name: str, now: "ProcessOrder") -> int:
        """Returns the most memory that a test may have to reload in `now` after a cache eviction.

        An evicting cache is assumed if earlier cases of the same test function kept memory that was later
        freed. A function whose cases all kept memory here is excluded, because those cases simply leave
        garbage.
        """
        if self._is_same_until(name, now) or _function_of(name) not in self._functions_that_may_keep_nothing:
            return 0
        cases = now._keepers_by_function.get(_function_of(name), ())
        earlier = [now.steps[case] for case in cases if now._surely_precedes(case, name)]
        if not any(case.was_freed for case in earlier):
            return 0
        return sum(case.kept_bytes for case in earlier)

    def movable_own_bytes(self, name: str, now: "ProcessOrder") -> int:
        """Returns how much more own memory the step `name` may have in the process `now` than it had here."""
        step = self.steps[name]
        kept_bytes = now.steps[name].kept_bytes
        # While a cache replaces one model with another, the smaller model counts as own memory.
        swapped_bytes = self.reloadable_bytes(name, now) - step.own_bytes
        # Own memory excludes kept memory, so memory that the step may no longer keep can reappear as own
        # memory.
        still_kept_bytes = max(0, kept_bytes - self._displaced_bytes(name, now)) if kept_bytes else 0
        hidden_bytes = max(0, step.kept_bytes - still_kept_bytes)
        if kept_bytes <= step.kept_bytes + MEMORY_NOISE_BYTES:
            return max(hidden_bytes, swapped_bytes)
        # The step keeps more than before, so it may have loaded a model in place of a displaced step. Allow
        # for the temporary peak of that load.
        loaders = [
            self.steps[other] for other in self._displaced(name, now, self.keepers[:_MAX_TRACKED_STEPS])
        ]
        # Replacing a cached model also causes a peak: the old model, kept by an earlier test, is still live
        # while the new model loads.
        replaceable_bytes = now._kept_by_tests_before_bytes(name)
        peaks_bytes = [max(loader.own_bytes, min(loader.kept_bytes, replaceable_bytes)) for loader in loaders]
        return max(hidden_bytes, swapped_bytes, max(peaks_bytes, default=0) - step.own_bytes)

    def movable_s(self, name: str, now: "ProcessOrder") -> float:
        """Returns how much longer the test `name` may take in the process `now` than it did here."""
        displaced = islice(self._displaced(name, now, self.slowest), _MAX_MOVED_SETUPS)
        time_s = sum(self.steps[other].duration_s for other in displaced)
        # Class and module fixtures are set up in the first test, and torn down in the last test, of each
        # block of consecutive tests from that class or file. A test that is newly first or last pays for
        # that.
        is_newly_at_an_edge = now._block_edges.get(name, set()) - self._block_edges.get(name, set())
        if is_newly_at_an_edge:
            time_s += self._longest_block_edge_by_file_s.get(_file_of(name), 0)
        return time_s

    def _kept_by_tests_before_bytes(self, name: str) -> int:
        tests = (other for other in self.keepers[:_MAX_TRACKED_STEPS] if not self.steps[other].is_fixture)
        return sum(self.kept_bytes(other) for other in tests if self._surely_precedes(other, name))

    def _displaced(self, name: str, now: "ProcessOrder", among: Iterable[str]) -> Iterator[str]:
        """Yields the steps in `among` that may have preceded `name` here, but may not precede it in `now`."""
        if self._is_same_until(name, now):
            return
        for other in among:
            may_have_preceded = other != name and self.steps[other].first_turn < self.steps[name].last_turn
            if may_have_preceded and not now._surely_precedes(other, name):
                yield other

    def _surely_precedes(self, other: str, name: str) -> bool:
        return other in self.steps and self.steps[other].last_turn < self.steps[name].first_turn

    def _displaced_bytes(self, name: str, now: "ProcessOrder") -> int:
        """Returns the memory kept by displaced steps, which step `name` may have to load itself in `now`."""
        largest = self.keepers[:_MAX_TRACKED_STEPS]
        tracked = [other for other in largest if other not in (OTHER_TESTS, IMPORTS)]
        displaced = list(self._displaced(name, now, tracked))
        size_bytes = sum(map(self.kept_bytes, displaced))
        if self.steps[name].is_fixture:
            # A fixture's turn is imprecise, so many steps count as displaced. Subtract the memory that those
            # steps still keep, since that memory has not moved.
            size_bytes -= sum(self._still_kept_bytes(other, now) for other in displaced)
        if not self._is_same_until(name, now):
            size_bytes += self._untracked_kept_bytes
        # A shard may import fewer modules, leaving a test to load their data.
        size_bytes += max(0, self.kept_bytes(IMPORTS) - now.kept_bytes(IMPORTS))
        return size_bytes + self.kept_bytes(OTHER_TESTS)

    def _still_kept_bytes(self, name: str, now: "ProcessOrder") -> int:
        """Returns how much of the memory that a step kept here it also keeps in `now`."""
        if name not in now.steps:
            return 0
        without_garbage_bytes = max(0, now.kept_bytes(name) - self.garbage_bytes(name, now))
        return min(self.kept_bytes(name), without_garbage_bytes)

    def _is_same_until(self, name: str, now: "ProcessOrder") -> bool:
        """Whether both processes ran the same tests in the same order, up to step `name`."""
        if now not in self._last_same_turns:
            self._last_same_turns[now] = self._last_same_turn(now)
        return self.steps[name].last_turn <= self._last_same_turns[now]

    def _last_same_turn(self, now: "ProcessOrder") -> float:
        """Returns the last turn up to which both orders match: -inf if none does, and inf if all do."""
        turn = -inf
        # If a test with an unknown turn is missing from `now`, no turn is known to match. That test may have
        # run first, with fixtures that loaded a model.
        tests = {name for name, step in self.steps.items() if not step.is_fixture}
        if tests.difference(self.sequence, now.steps):
            return turn
        for name, other in zip_longest(self.sequence, now.sequence):
            if name != other:
                return turn
            turn = self.steps[name].first_turn
        return inf if self.sequence else turn

    @cached_property
    def _keepers_by_function(self) -> dict[str, list[str]]:
        keepers: dict[str, list[str]] = {}
        for name in self.keepers[:_MAX_TRACKED_STEPS]:
            keepers.setdefault(_function_of(name), []).append(name)
        return keepers

    @cached_property
    def _functions_that_may_keep_nothing(self) -> set[str]:
        names = (name for name, step in self.steps.items() if step.kept_bytes <= MEMORY_NOISE_BYTES)
        return set(map(_function_of, names))

    @cached_property
    def _untracked_kept_bytes(self) -> int:
        return sum(map(self.kept_bytes, self.keepers[_MAX_TRACKED_STEPS:]))

    @cached_property
    def _block_edges(self) -> dict[str, set[Literal["first", "last"]]]:
        """The tests that are "first" or "last" in a block of consecutive tests from one class or file."""
        edges: dict[str, set[Literal["first", "last"]]] = {}
        for _, names in groupby(self.sequence, key=_scope_of):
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


def processes_of(shard: Shard) -> list[ProcessOrder]:
    """Groups a shard's tests and fixtures by the process that ran them."""
    by_worker: dict[int | None, ProcessOrder] = defaultdict(ProcessOrder)
    for name, test in shard.tests.items():
        process = by_worker[test.worker]
        first_turn, last_turn = _ANY_TURN if test.turn is None else (test.turn, test.turn)
        process.steps[name] = _step(first_turn, last_turn, test, is_fixture=False)
        process.knows_kept_memory |= test.memory_kept_bytes is not None
    workers_with_fixtures = dict.fromkeys(fixture.worker for _, fixture in shard.fixtures)
    turns = {worker: _turns_by_scope(by_worker[worker]) for worker in workers_with_fixtures}
    for name, fixture in shard.fixtures:
        process = by_worker[fixture.worker]
        first_turn, last_turn = turns[fixture.worker].get(_scope_of(name), _ANY_TURN)
        # The setup ran at some point between just before the first test in the fixture's scope and just after
        # the last test.
        process.steps[name] = _step(first_turn - 0.5, last_turn + 0.5, fixture, is_fixture=True)
        process.knows_kept_memory = True
    return list(by_worker.values())


def processes_that_ran(name: str, processes: Sequence[ProcessOrder]) -> list[ProcessOrder]:
    """Returns the processes that ran the named test, or set up the named fixture."""
    return [process for process in processes if name in process.steps]


def _step(first_turn: float, last_turn: float, figures: Figures, *, is_fixture: bool) -> OrderStep:
    return OrderStep(
        first_turn,
        last_turn,
        duration_s=0 if figures.duration_s is None else figures.duration_s,
        own_bytes=0 if figures.memory_own_bytes is None else figures.memory_own_bytes,
        kept_bytes=0 if figures.memory_kept_bytes is None else figures.memory_kept_bytes,
        lasting_bytes=figures.memory_lasting_bytes,
        is_fixture=is_fixture,
    )


def _file_of(name: str) -> str:
    return name.partition("::")[0]


def _function_of(name: str) -> str:
    return name.partition("[")[0]


def _scope_of(name: str) -> str:
    """Returns the class or file that contains a test or fixture. Empty for a session-scoped fixture."""
    return _function_of(name).rpartition("::")[0]


def _turns_by_scope(process: ProcessOrder) -> dict[str, tuple[float, float]]:
    """Returns the turns of the first and the last test in each class and file."""
    turns: dict[str, tuple[float, float]] = {}
    for name, step in process.steps.items():
        scope = _scope_of(name)
        while scope:
            first_turn, last_turn = turns.get(scope, (inf, -inf))
            turns[scope] = (min(first_turn, step.first_turn), max(last_turn, step.last_turn))
            scope = _scope_of(scope)
    return turns
