"""How much of a change the order of tests can explain.

What several tests share is charged to whichever runs first in each process: the memory of a cached model, or
the time of a warm-up. So a test or a fixture can take more than before with no change of code, but only by
what was charged to those that are *displaced*: they ran before it in its process then, and do not now.

    ceiling = what it took before + what the displaced took before

That holds for any order, number of workers and shards. A new test can only take a charge away.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from heapq import nlargest
from itertools import islice, zip_longest
from math import inf
from typing import NamedTuple

from ci_gpu.baseline.figures import IMPORTS, OTHER_TESTS, Figures
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

_MOST_FOLLOWED = 200  # of a process's largest steps; the smaller ones always count as displaced
_MOST_SET_UPS = 3  # that are taken to move to one test: a warm-up, and two shared fixtures


class Step(NamedTuple):
    """A test, or a shared fixture's set-up, which ran at some turn from `first` to `last`."""

    first: float
    last: float
    duration_s: float
    own_bytes: int
    kept_bytes: int
    is_fixture: bool = False


class Process:
    """What one process ran."""

    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}
        self.knows_kept_memory = False  # an earlier release did not measure it
        self._same_turns: dict[Process, float] = {}

    @cached_property
    def sequence(self) -> list[str]:
        """Its tests whose turn is known, in order."""
        names = [name for name, step in self.steps.items() if step.first == step.last and not step.is_fixture]
        return sorted(names, key=lambda name: self.steps[name].first)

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

    def displaced(self, name: str, now: "Process", among: Iterable[str]) -> Iterator[Step]:
        """Those of `among` that may have run before `name` here, and may not in the process `now`."""
        if self._is_same_until(name, now):
            return
        for other in among:
            step = self.steps[other]
            still_precedes = other in now.steps and now.steps[other].last < now.steps[name].first
            if other != name and step.first < self.steps[name].last and not still_precedes:
                yield step

    def movable_bytes(self, name: str, now: "Process") -> int:
        """How much more `name` may keep in the process `now` than it did here."""
        # Garbage that was collected in mid-test has counted as the test's own.
        garbage_bytes = max(0, self.steps[name].own_bytes - now.steps[name].own_bytes)
        return self._displaced_bytes(name, now) + garbage_bytes

    def movable_own_bytes(self, name: str, now: "Process") -> int:
        """How much more own memory `name` may have in the process `now` than it had here."""
        step = self.steps[name]
        kept_bytes = now.steps[name].kept_bytes
        # What it kept here, and may not keep now, may have hidden as much of its peak.
        still_kept_bytes = max(0, kept_bytes - self._displaced_bytes(name, now)) if kept_bytes else 0
        hidden_bytes = max(0, step.kept_bytes - still_kept_bytes)
        if kept_bytes <= step.kept_bytes + MEMORY_NOISE_BYTES:
            return hidden_bytes
        # It has loaded a model in another's stead, and loading has a peak of its own.
        loaders = self.displaced(name, now, self.keepers[:_MOST_FOLLOWED])
        return max(hidden_bytes, *(loader.own_bytes - step.own_bytes for loader in loaders), 0)

    def movable_s(self, name: str, now: "Process") -> float:
        """How much longer the test `name` may take in the process `now` than it did here."""
        displaced = islice(self.displaced(name, now, self.slowest), _MOST_SET_UPS)
        time_s = sum(step.duration_s for step in displaced)
        # A class's or a file's fixtures are set up and torn down wherever a row of its tests begins and ends.
        if now._row_ends.get(name, set()) - self._row_ends.get(name, set()):
            time_s += self._longest_by_file_s.get(_file_of(name), 0)
        return time_s

    def kept_bytes(self, name: str) -> int:
        """What that step kept, or 0 if there is none."""
        return self.steps[name].kept_bytes if name in self.steps else 0

    def _displaced_bytes(self, name: str, now: "Process") -> int:
        followed = [other for other in self.keepers[:_MOST_FOLLOWED] if other not in (OTHER_TESTS, IMPORTS)]
        size_bytes = sum(step.kept_bytes for step in self.displaced(name, now, followed))
        if not self._is_same_until(name, now):
            size_bytes += self._small_kept_bytes
        size_bytes += max(0, self.kept_bytes(IMPORTS) - now.kept_bytes(IMPORTS))  # a shard may import less
        return size_bytes + self.kept_bytes(OTHER_TESTS)

    def _is_same_until(self, name: str, now: "Process") -> bool:
        """Whether both processes ran the same tests in the same order, up to that step."""
        if now not in self._same_turns:
            self._same_turns[now] = self._last_same_turn(now)
        return self.steps[name].last <= self._same_turns[now]

    def _last_same_turn(self, now: "Process") -> float:
        turn = -inf
        for name, other in zip_longest(self.sequence, now.sequence):
            if name != other:
                return turn
            turn = self.steps[name].first
        return inf if self.sequence else turn

    @cached_property
    def _small_kept_bytes(self) -> int:
        return sum(map(self.kept_bytes, self.keepers[_MOST_FOLLOWED:]))

    @cached_property
    def _row_ends(self) -> dict[str, set[str]]:
        """The tests that begin or end a row of tests of one class or file, and which of the two they do."""
        ends: dict[str, set[str]] = {}
        for name, following in zip(["", *self.sequence], [*self.sequence, ""], strict=True):
            if not name or not following or _scope_of(name) != _scope_of(following):
                ends.setdefault(name, set()).add("last")
                ends.setdefault(following, set()).add("first")
        return ends

    @cached_property
    def _longest_by_file_s(self) -> dict[str, float]:
        """Among the tests at the ends of rows, which are those that pay."""
        longest_s: dict[str, float] = {}
        for name in self._row_ends.keys() & self.steps.keys():
            longest_s[_file_of(name)] = max(longest_s.get(_file_of(name), 0), self.steps[name].duration_s)
        return longest_s


def processes_of(
    tests: Iterable[tuple[str, Figures]], fixtures: Iterable[tuple[str, Figures]]
) -> list[Process]:
    """The processes of one shard."""
    processes: dict[int | None, Process] = {}
    for name, test in tests:
        if test.worker not in processes:
            processes[test.worker] = Process()
        first, last = (-inf, inf) if test.turn is None else (test.turn, test.turn)
        processes[test.worker].steps[name] = _step(first, last, test, is_fixture=False)
        processes[test.worker].knows_kept_memory |= test.memory_kept_bytes is not None
    spans: dict[Process, dict[str, tuple[float, float]]] = {}
    for name, fixture in fixtures:
        process = processes.setdefault(fixture.worker, Process())
        if process not in spans:
            spans[process] = _spans_by_scope(process)
        first, last = spans[process].get(_scope_of(name), (-inf, inf))
        process.steps[name] = _step(first - 0.5, last + 0.5, fixture, is_fixture=True)
        process.knows_kept_memory = True
    return list(processes.values())


def running(name: str, processes: Sequence[Process]) -> list[Process]:
    """The processes that ran that test or set up that fixture."""
    return [process for process in processes if name in process.steps]


def _file_of(name: str) -> str:
    return name.partition("::")[0]


def _step(first: float, last: float, figures: Figures, *, is_fixture: bool) -> Step:
    own_bytes = figures.memory_own_bytes or 0
    return Step(first, last, figures.duration_s or 0, own_bytes, figures.memory_kept_bytes or 0, is_fixture)


def _scope_of(name: str) -> str:
    """The class or file that a test or a fixture is in. It is empty for a session's fixture."""
    return name.partition("[")[0].rpartition("::")[0]


def _spans_by_scope(process: Process) -> dict[str, tuple[float, float]]:
    """The turns of the first and last test of each class and file. Its fixtures are set up in between."""
    spans: dict[str, tuple[float, float]] = {}
    for name, step in process.steps.items():
        scope = _scope_of(name)
        while scope:
            first, last = spans.get(scope, (inf, -inf))
            spans[scope] = (min(first, step.first), max(last, step.last))
            scope = _scope_of(scope)
    return spans
