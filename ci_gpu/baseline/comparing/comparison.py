"""The result of comparing a run with earlier runs."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from ci_gpu.baseline.comparing.change import Change
from ci_gpu.baseline.skipped import SKIPPED
from ci_gpu.report.types import Report

NO_NAME = "(no name)"
OTHER_DEVICES = "the base ran on another kind of device"  # begins that mismatch with a single run


class Comparison(NamedTuple):
    """What has changed in a new run, and why some of that may not be known."""

    job: Change
    phases: Sequence[Change] = ()  # the largest change first
    tests: Sequence[Change] = ()  # likewise
    warnings: Sequence[str] = ()  # whole sentences
    simulated: bool = False
    mismatches: Sequence[str] = ()  # why no difference means anything
    cuts: Sequence[str] = ()  # why a side is no whole job
    blind_spots: Sequence[str] = ()  # why growth of memory may have gone unseen
    baseline_runs: int | None = None  # None against a single run that was given by itself
    shards: str | None = None  # as "1 of 3 shards", if some are lacking
    lacks_runs_for_time: bool = False
    omissions: Sequence[str] = ()  # why too little was compared
    skipped_gpu_tests: Sequence[str] = ()  # those that used the GPU before
    shared: Sequence[Change] = ()  # growth of kept memory, and the own memory of shared fixtures

    def in_both(self) -> Iterator[Change]:
        """Yields the job, phases, tests and fixtures that both sides have."""
        changes = chain([self.job], self.phases, self.tests, self.shared)
        return (change for change in changes if change.is_in_both)


def shown_name(*names: str | None) -> str:
    """Returns the first of these names that is not empty, or words that say that there is none."""
    return next(filter(None, names), NO_NAME)


def all_gpu_tests_skipped(side: str, reports: Sequence[Report]) -> list[str]:
    """Says that the "base" or "new" side has shown too little, if all its reports warn of skipped tests."""
    for report in reports:
        if not any(finding.code == SKIPPED for finding in report.findings):
            return []
    return [f"the {side} run skipped tests that use the GPU"]
