"""Groups a shard's tests and fixtures by the process that ran them, as the steps that `order.py` explains."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from math import inf

from ci_gpu.baseline.comparing.order import OrderStep, ProcessOrder, scope_of
from ci_gpu.baseline.figures import Figures, counts_by_size
from ci_gpu.baseline.history import Shard
from ci_gpu.baseline.many_tests import are_many
from ci_gpu.model.units import MIB

_LEAST_LISTED_BYTES = 2 * MIB  # The tensors of a step that keeps less may not be listed, and do not matter.
_MAX_CACHED_STEPS = 1000  # More than the slowest steps and the largest keepers, which each test consults.
_ANY_TURN = (-inf, inf)  # The range of turns for a step whose position is unknown.
_NO_TENSORS = Counter[int]()


class _StepsOnDemand(Mapping[str, OrderStep]):
    """A process's steps. It makes a test's step when that is read, which saves holding one for each test."""

    def __init__(self, tests: Mapping[str, Figures]) -> None:
        self._steps: dict[str, OrderStep | None] = {}  # None for a test
        self._test_step = lru_cache(_MAX_CACHED_STEPS)(lambda name: _test_step(tests[name]))

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[str]:
        return iter(self._steps)

    def __contains__(self, name: object) -> bool:
        return name in self._steps

    def __getitem__(self, name: str) -> OrderStep:
        return self._steps[name] or self._test_step(name)

    def add_test(self, name: str) -> None:
        """Adds one of the shard's tests."""
        self._steps[name] = None

    def add_fixture(self, name: str, step: OrderStep) -> None:
        """Adds the setup of a shared fixture."""
        self._steps[name] = step


def processes_of(shard: Shard) -> list[ProcessOrder]:
    """Returns the processes that ran a shard's tests and fixtures."""
    by_worker: dict[int | None, _StepsOnDemand] = defaultdict(lambda: _StepsOnDemand(shard.tests))
    workers_with_fixtures = {fixture.worker for _, fixture in shard.fixtures}
    workers_with_kept_memory = workers_with_fixtures.copy()
    for name, test in shard.tests.items():
        by_worker[test.worker].add_test(name)
        if test.memory_kept_bytes is not None:
            workers_with_kept_memory.add(test.worker)
    turns = {worker: _turns_by_scope(by_worker.get(worker, {})) for worker in workers_with_fixtures}
    for name, fixture in shard.fixtures:
        first_turn, last_turn = turns[fixture.worker].get(scope_of(name), _ANY_TURN)
        # The setup ran at some point between just before the first test in the fixture's scope and just after
        # the last test.
        step = _step(first_turn - 0.5, last_turn + 0.5, fixture, is_fixture=True)
        by_worker[fixture.worker].add_fixture(name, step)
    is_large = are_many(len(shard.tests))  # Otherwise, a dict is faster to read.
    return [
        ProcessOrder(steps if is_large else dict(steps), knows_kept_memory=worker in workers_with_kept_memory)
        for worker, steps in by_worker.items()
    ]


def _test_step(test: Figures) -> OrderStep:
    first_turn, last_turn = _ANY_TURN if test.turn is None else (test.turn, test.turn)
    return _step(first_turn, last_turn, test, is_fixture=False)


def _step(first_turn: float, last_turn: float, figures: Figures, *, is_fixture: bool) -> OrderStep:
    kept_bytes = 0 if figures.memory_kept_bytes is None else figures.memory_kept_bytes
    tensors = _NO_TENSORS if kept_bytes <= _LEAST_LISTED_BYTES else None
    if figures.kept_tensors:
        tensors = counts_by_size(figures.kept_tensors)
    return OrderStep(
        first_turn,
        last_turn,
        duration_s=0 if figures.duration_s is None else figures.duration_s,
        own_bytes=0 if figures.memory_own_bytes is None else figures.memory_own_bytes,
        kept_bytes=kept_bytes,
        lasting_bytes=figures.memory_lasting_bytes,
        is_fixture=is_fixture,
        tensors=tensors,
        released_bytes=0 if figures.released_bytes is None else figures.released_bytes,
    )


def _turns_by_scope(steps: Mapping[str, OrderStep]) -> dict[str, tuple[float, float]]:
    """Returns the turns of the first and the last test in each class and file."""
    turns: dict[str, tuple[float, float]] = {}
    for name, step in steps.items():
        scope = scope_of(name)
        while scope:
            first_turn, last_turn = turns.get(scope, (inf, -inf))
            turns[scope] = (min(first_turn, step.first_turn), max(last_turn, step.last_turn))
            scope = scope_of(scope)
    return turns
