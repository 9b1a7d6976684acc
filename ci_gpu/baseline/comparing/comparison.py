"""The result of comparing a run with earlier runs."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from ci_gpu.baseline.comparing.change import Change
from ci_gpu.baseline.skipped import SKIPPED
from ci_gpu.report.types import Report

NO_NAME = "(no name)"
# The start of the message for a base run on different devices.
OTHER_DEVICES = "the base ran on another kind of device"


class Comparison(NamedTuple):
    """The changes in a new run, and any reasons why the comparison is incomplete or unreliable."""

    job: Change
    phases: Sequence[Change] = ()  # Largest change first.
    tests: Sequence[Change] = ()  # Largest change first.
    warnings: Sequence[str] = ()  # Complete sentences, ready to display.
    simulated: bool = False
    mismatches: Sequence[str] = ()  # Reasons why the runs are not comparable at all.
    cuts: Sequence[str] = ()  # Reasons why one of the runs does not cover a whole job.
    blind_spots: Sequence[str] = ()  # Reasons why memory growth may have been missed.
    # The number of earlier builds used. None when comparing with a single run instead of a baseline.
    baseline_runs: int | None = None
    shards: str | None = None  # Text such as "1 of 3 shards", if some shards are missing.
    lacks_runs_for_time: bool = False  # Whether there are too few timed runs to estimate timing noise.
    omissions: Sequence[str] = ()  # Reasons why too little was compared.
    skipped_gpu_tests: Sequence[str] = ()  # Skipped tests that used the GPU in earlier runs.
    # Growth on single ranks and in kept memory, and changes in shared fixtures' own memory.
    shared: Sequence[Change] = ()

    def in_both(self) -> Iterator[Change]:
        """Yields the changes for the job, phases, tests and fixtures that are present in both runs."""
        changes = chain([self.job], self.phases, self.tests, self.shared)
        return (change for change in changes if change.is_in_both)


def shown_name(*names: str | None) -> str:
    """Returns the first non-empty name, or a placeholder if there is none."""
    return next(filter(None, names), NO_NAME)


def all_gpu_tests_skipped(side: str, reports: Sequence[Report]) -> list[str]:
    """Returns a message if every report of the "base" or "new" side warns of skipped GPU tests."""
    for report in reports:
        if not any(finding.code == SKIPPED for finding in report.findings):
            return []
    return [f"the {side} run skipped tests that use the GPU"]
