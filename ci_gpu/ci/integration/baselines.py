"""Where an integration keeps a job's baseline, and which runs it saves there.

The code that reads and writes baselines is imported only by jobs that have one.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from ci_gpu.baseline.summary import BaselineComparison, against_file
from ci_gpu.ci.identity import is_default_branch
from ci_gpu.ci.integration.options import is_on
from ci_gpu.command.invocation import Invocation
from ci_gpu.model.phrasing import count
from ci_gpu.report.types import Report

if TYPE_CHECKING:
    from ci_gpu.baseline.add import Candidate

NO_BASELINE_YET = "there is no baseline yet; a passing run of the default branch makes one"


class BaselineStore(Protocol):
    """A place that keeps baselines from one build to the next."""

    def compare(self, reports: Sequence[Report], *, is_whole_build: bool = False) -> BaselineComparison:
        """Compares reports with their job's baseline.

        `reports` is this job's own report or, with `is_whole_build`, the reports of all shards of any one
        job.
        """

    def add(self, key: str, runs: Sequence["Candidate"]) -> int:
        """Adds runs to the baseline of the job with this key, and returns how many were new."""


class BaselineFile:
    """A `BaselineStore` that is a single file, which the user names and all agents can access."""

    def __init__(self, path: str) -> None:
        self._path = path

    def compare(self, reports: Sequence[Report], *, is_whole_build: bool = False) -> BaselineComparison:
        """Compares the reports with the file.

        If there is no baseline yet, `problem` says how to create it.
        """
        against = against_file(reports, self._path, is_whole_build=is_whole_build)
        return against._replace(problem=NO_BASELINE_YET) if against.is_missing else against

    def add(self, key: str, runs: Sequence["Candidate"]) -> int:
        """Adds the runs to the file, under a lock.

        `key` is unused, since one file holds every job's baseline.
        """
        from ci_gpu.baseline.add import add
        from ci_gpu.baseline.storage.file import edit_baseline

        with edit_baseline(self._path) as baseline:
            return add(baseline, runs, tell)


def named_file(call: Invocation) -> BaselineFile | None:
    """Returns the store that the setting `baseline` names, if it is set."""
    return BaselineFile(call.settings.baseline) if call.settings.baseline else None


def save_runs(call: Invocation, store: BaselineStore, reports: Sequence[Report]) -> None:
    """Saves the runs that have passed, if this is a build of the default branch. A failure is a warning."""
    if not (is_on(call, "save-baseline", default=True) and is_default_branch(call.environ)):
        return
    from ci_gpu.baseline.add import Candidate, rejections

    candidates = [Candidate.of(report.job.key or "the job", report) for report in reports]
    refused = rejections(candidates)
    for message in refused.values():
        tell(message)
    runs_by_key: dict[str, list[Candidate]] = {}
    for index, candidate in enumerate(candidates):
        if index not in refused:
            runs_by_key.setdefault(candidate.key, []).append(candidate)
    for key, runs in runs_by_key.items():
        with call.warning_on_error("cannot save the baseline"):
            if added_count := store.add(key, runs):
                tell(f"saved {count(added_count, 'run')}")


def comparison_fault(against: BaselineComparison | None) -> str | None:
    """Returns why the comparison with the baseline failed, or None. A missing baseline is not a failure."""
    if against is None or against.is_missing:
        return None
    return against.problem


def tell(message: str) -> None:
    """Prints a line about the baseline to stdout. Output on stderr would count as a warning."""
    print(f"ci-gpu: baseline: {message}", flush=True)
