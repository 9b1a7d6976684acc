"""Names the test or the phase in which an idle time lies."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from ci_gpu.report.types import IdlePeriod, IdleStretch, PhaseReport, TestReport

_INSIDE_SHARE = 0.8  # an idle time lies in a test or a phase that covers this share of it

_Idle = TypeVar("_Idle", IdlePeriod, IdleStretch)


class _IdleSpan(NamedTuple):
    """When an idle time was."""

    start_ns: int
    duration_ns: int


class Places:
    """Finds the test and the phase of many idle times, with one pass over the tests."""

    def __init__(
        self,
        idle_times: Iterable[IdlePeriod | IdleStretch],
        tests: Iterable[TestReport],
        phases: Iterable[PhaseReport],
    ) -> None:
        spans = sorted({_IdleSpan(idle.start_ns, idle.duration_ns) for idle in idle_times})
        self._tests = _names_by_span(spans, ((test.id, test.start_ns, test.end_ns) for test in tests))
        self._phases = _names_by_span(spans, ((phase.name, phase.start_ns, phase.end_ns) for phase in phases))

    def placed(self, idle: _Idle) -> _Idle:
        """The idle time with its test and its phase. Each stays unknown unless exactly one covers it."""
        span = _IdleSpan(idle.start_ns, idle.duration_ns)
        phase = self._phases.get(span) if idle.phase is None else idle.phase
        return idle._replace(test=self._tests.get(span), phase=phase)


def _names_by_span(
    spans: Sequence[_IdleSpan], named: Iterable[tuple[str, int, int]]
) -> dict[_IdleSpan, str | None]:
    """Maps each span to the name that covers it, or to None if several names do.

    `spans` must be sorted. `named` has the name, the start and the end of each test or phase.
    """
    if not spans:
        return {}
    names: dict[_IdleSpan, str | None] = {}
    starts_ns = [span.start_ns for span in spans]
    for name, start_ns, end_ns in named:
        # A span that starts even earlier has too much of its time before `start_ns`.
        earliest_ns = end_ns - (end_ns - start_ns) / _INSIDE_SHARE
        for span in spans[bisect_left(starts_ns, earliest_ns) : bisect_left(starts_ns, end_ns)]:
            if _lies_in(span, start_ns, end_ns):
                has_other_name = span in names and names[span] != name
                names[span] = None if has_other_name else name
    return names


def _lies_in(span: _IdleSpan, start_ns: int, end_ns: int) -> bool:
    shared_ns = min(end_ns, span.start_ns + span.duration_ns) - max(start_ns, span.start_ns)
    return shared_ns >= span.duration_ns * _INSIDE_SHARE
