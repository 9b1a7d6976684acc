"""Works out how much memory and time can move to a test when the order of tests changes.

What several tests share is charged to whichever runs first in each process: the memory of a cached model, or
the time of a warm-up. So a test or a fixture can take more than before with no change of code, but only by
what was charged to those that are *displaced*: they ran before it in its process then, and do not now.

    ceiling = what it took before + what the displaced took before

That holds for any order, number of workers and shards. A new test can only take a charge away.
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
from ci_gpu.report.reserved_names import IMPORTS, OTHER_TESTS
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

_MOST_FOLLOWED = 200  # of a process's largest steps; the smaller ones always count as displaced
_MOST_SET_UPS = 3  # that are taken to move to one test: a warm-up, and two shared fixtures
_ANY_TURN = (-inf, inf)


class OrderStep(NamedTuple):
    """A test, or a shared fixture's set-up, which ran at some turn from `first_turn` to `last_turn`.

    Its figures are what was charged to it. One that was not measured is 0, and so excuses no growth.
    """

    first_turn: float
    last_turn: float
    duration_s: float
    own_bytes: int
    kept_bytes: int
    lasting_bytes: int | None  # the part of `kept_bytes` that is surely no garbage and was never freed
    is_fixture: bool

    @property
    def is_test_with_turn(self) -> bool:
        """Whether it is a test whose place in the order is known."""
        return self.first_turn == self.last_turn  # a fixture's span is never empty

    @property
    def was_freed(self) -> bool:
        """Whether some of the memory that it kept is known not to have lasted."""
        if self.lasting_bytes is None:
            return False
        return self.lasting_bytes < self.kept_bytes - MEMORY_NOISE_BYTES


class ProcessOrder:
    """The tests and fixtures that one process ran, and their order.

    A method that takes `now` is asked of a process of the earlier run, about a process of the new run.
    """

    def __init__(self) -> None:
        self.steps: dict[str, OrderStep] = {}
        self.knows_kept_memory = False  # an earlier release did not measure it
        self._last_same_turns: dict[ProcessOrder, float] = {}

    @cached_property
    def sequence(self) -> list[str]:
        """Its tests whose turn is known, in order."""
        names = [name for name, step in self.steps.items() if step.is_test_with_turn]
        return sorted(names, key=lambda name: self.steps[name].first_turn)

    @cached_property
    def keepers(self) -> list[str]:
        """The steps that kept memory, the largest first."""
        names = [name for name, step in self.steps.items() if step.kept_bytes]
        return sorted(names, key=lambda name: -self.steps[name].kept_bytes)

    @cached_property
    def files(self) -> set[str]:
        """The files of its tests."""
        return set(map(_file_of, self.sequence))

    @cached_property
    def slowest(self) -> list[str]:
        """The steps that took the longest, the longest first."""
        return nlargest(_MOST_FOLLOWED, self.steps, key=lambda name: self.steps[name].duration_s)

    def kept_bytes(self, name: str) -> int:
        """Returns what that step kept, which is nothing if it did not run here."""
        return self.steps[name].kept_bytes if name in self.steps else 0

    def movable_kept_bytes(self, name: str, now: "ProcessOrder") -> int:
        """Returns how much more the step `name` may keep in the process `now` than it did here."""
        moved_bytes = self._displaced_bytes(name, now) + self.reloadable_bytes(name, now)
        return moved_bytes + self.garbage_bytes(name, now)

    def garbage_bytes(self, name: str, now: "ProcessOrder") -> int:
        """Returns the own memory that a step has lost, and that may be garbage which it now keeps.

        Garbage counts as a test's own if it is collected in mid-test, and as kept otherwise.
        """
        step = self.steps[name]
        later = now.steps[name]
        lost_bytes = step.own_bytes - later.own_bytes
        if step.lasting_bytes and later.lasting_bytes:
            # A cached model that has grown hides more of the peak, and is no garbage.
            lost_bytes -= max(0, later.lasting_bytes - step.lasting_bytes)
        return max(0, lost_bytes)

    def reloadable_bytes(self, name: str, now: "ProcessOrder") -> int:
        """Returns the most that a test may have to load again in `now`, because a cache has evicted it.

        The sign of such a cache is that earlier cases of the test's function kept memory that did not last.
        A function whose cases all kept memory here does not count, since they simply leave garbage.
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
        # While a cache swaps two models, the smaller one counts as the test's own.
        swapped_bytes = self.reloadable_bytes(name, now) - step.own_bytes
        # What it kept here, and may not keep now, may have hidden as much of its peak.
        still_kept_bytes = max(0, kept_bytes - self._displaced_bytes(name, now)) if kept_bytes else 0
        hidden_bytes = max(0, step.kept_bytes - still_kept_bytes)
        if kept_bytes <= step.kept_bytes + MEMORY_NOISE_BYTES:
            return max(hidden_bytes, swapped_bytes)
        # It has loaded a model in another's stead, and loading has a peak of its own.
        loaders = [self.steps[other] for other in self._displaced(name, now, self.keepers[:_MOST_FOLLOWED])]
        # So has replacing one: a cache holds the old model, which an earlier test kept, beside the new.
        replaceable_bytes = now._kept_by_tests_before_bytes(name)
        peaks_bytes = [max(loader.own_bytes, min(loader.kept_bytes, replaceable_bytes)) for loader in loaders]
        return max(hidden_bytes, swapped_bytes, max(peaks_bytes, default=0) - step.own_bytes)

    def movable_s(self, name: str, now: "ProcessOrder") -> float:
        """Returns how much longer the test `name` may take in the process `now` than it did here."""
        displaced = islice(self._displaced(name, now, self.slowest), _MOST_SET_UPS)
        time_s = sum(self.steps[other].duration_s for other in displaced)
        # A class's or a file's fixtures are set up and torn down wherever a row of its tests begins and ends.
        is_newly_at_an_end = now._row_ends.get(name, set()) - self._row_ends.get(name, set())
        if is_newly_at_an_end:
            time_s += self._longest_row_end_by_file_s.get(_file_of(name), 0)
        return time_s

    def _kept_by_tests_before_bytes(self, name: str) -> int:
        tests = (other for other in self.keepers[:_MOST_FOLLOWED] if not self.steps[other].is_fixture)
        return sum(self.kept_bytes(other) for other in tests if self._surely_precedes(other, name))

    def _displaced(self, name: str, now: "ProcessOrder", among: Iterable[str]) -> Iterator[str]:
        """Yields those of `among` that may have run before `name` here, and may not in the process `now`."""
        if self._is_same_until(name, now):
            return
        for other in among:
            may_have_preceded = other != name and self.steps[other].first_turn < self.steps[name].last_turn
            if may_have_preceded and not now._surely_precedes(other, name):
                yield other

    def _surely_precedes(self, other: str, name: str) -> bool:
        return other in self.steps and self.steps[other].last_turn < self.steps[name].first_turn

    def _displaced_bytes(self, name: str, now: "ProcessOrder") -> int:
        """The memory that others kept here before `name`, and that it may have to load itself in `now`."""
        followed = [other for other in self.keepers[:_MOST_FOLLOWED] if other not in (OTHER_TESTS, IMPORTS)]
        displaced = list(self._displaced(name, now, followed))
        size_bytes = sum(map(self.kept_bytes, displaced))
        if self.steps[name].is_fixture:
            # A fixture's turn is vague, so many count as displaced. What they keep as before has not moved.
            size_bytes -= sum(self._still_kept_bytes(other, now) for other in displaced)
        if not self._is_same_until(name, now):
            size_bytes += self._unfollowed_kept_bytes
        size_bytes += max(0, self.kept_bytes(IMPORTS) - now.kept_bytes(IMPORTS))  # a shard may import less
        return size_bytes + self.kept_bytes(OTHER_TESTS)

    def _still_kept_bytes(self, name: str, now: "ProcessOrder") -> int:
        """How much of what a step kept here it keeps in the process `now` too."""
        if name not in now.steps:
            return 0
        without_garbage_bytes = max(0, now.kept_bytes(name) - self.garbage_bytes(name, now))
        return min(self.kept_bytes(name), without_garbage_bytes)

    def _is_same_until(self, name: str, now: "ProcessOrder") -> bool:
        """Whether both processes ran the same tests in the same order, up to that step."""
        if now not in self._last_same_turns:
            self._last_same_turns[now] = self._last_same_turn(now)
        return self.steps[name].last_turn <= self._last_same_turns[now]

    def _last_same_turn(self, now: "ProcessOrder") -> float:
        turn = -inf
        # A test without a turn that `now` lacks may have come first, with fixtures that loaded a model.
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
        for name in self.keepers[:_MOST_FOLLOWED]:
            keepers.setdefault(_function_of(name), []).append(name)
        return keepers

    @cached_property
    def _functions_that_may_keep_nothing(self) -> set[str]:
        names = (name for name, step in self.steps.items() if step.kept_bytes <= MEMORY_NOISE_BYTES)
        return set(map(_function_of, names))

    @cached_property
    def _unfollowed_kept_bytes(self) -> int:
        return sum(map(self.kept_bytes, self.keepers[_MOST_FOLLOWED:]))

    @cached_property
    def _row_ends(self) -> dict[str, set[Literal["first", "last"]]]:
        """The tests that begin or end a row of tests of one class or file, and which of the two they do."""
        ends: dict[str, set[Literal["first", "last"]]] = {}
        for _, names in groupby(self.sequence, key=_scope_of):
            row = list(names)
            ends.setdefault(row[0], set()).add("first")
            ends.setdefault(row[-1], set()).add("last")
        return ends

    @cached_property
    def _longest_row_end_by_file_s(self) -> dict[str, float]:
        """For each file, the longest time of a test that paid for a set-up or a teardown."""
        longest_s: dict[str, float] = {}
        for name in self._row_ends:
            file = _file_of(name)
            longest_s[file] = max(longest_s.get(file, 0), self.steps[name].duration_s)
        return longest_s


def processes_of(shard: Shard) -> list[ProcessOrder]:
    """Sorts a shard's tests and fixtures into the processes that ran them."""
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
        # It was set up from just before the first test of its scope to just after the last.
        process.steps[name] = _step(first_turn - 0.5, last_turn + 0.5, fixture, is_fixture=True)
        process.knows_kept_memory = True
    return list(by_worker.values())


def running(name: str, processes: Sequence[ProcessOrder]) -> list[ProcessOrder]:
    """Picks the processes that ran that test, or set up that fixture."""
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
    """The class or file that a test or a fixture is in. It is empty for a session's fixture."""
    return _function_of(name).rpartition("::")[0]


def _turns_by_scope(process: ProcessOrder) -> dict[str, tuple[float, float]]:
    """The turns of the first and the last test of each class and file."""
    turns: dict[str, tuple[float, float]] = {}
    for name, step in process.steps.items():
        scope = _scope_of(name)
        while scope:
            first_turn, last_turn = turns.get(scope, (inf, -inf))
            turns[scope] = (min(first_turn, step.first_turn), max(last_turn, step.last_turn))
            scope = _scope_of(scope)
    return turns
