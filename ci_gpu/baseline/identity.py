"""Identifies a report's job and build, and decides whether its run qualifies for a baseline."""

import re
from collections.abc import Hashable, Iterable

from ci_gpu.model.phrasing import count
from ci_gpu.report.coverage import is_memory_known
from ci_gpu.report.types import JobReport, Report
from ci_gpu.report.unknown_owners import may_show_a_neighbour

_ROUNDING_NS = 2_000_000  # Tolerance for the rounding of times in a JSON report.
_BUILD_IN_URL = re.compile(r"/(?:actions/runs|builds)/(\d+)")


def job_key(report: Report) -> str:
    """Returns the key that matches a job's runs. Reports of the first release have only a job name."""
    return report.job.key or report.job.name or ""


def device_names(report: Report) -> str:
    """Names the models of a run's devices, as in "NVIDIA H100 and NVIDIA L4"."""
    return kind_of((device.name for device in report.devices), is_simulated=False)


def device_kind(report: Report) -> str:
    """Returns the kind of device under which a baseline stores this run."""
    return kind_of((device.name for device in report.devices), is_simulated=report.simulated)


def kind_of(names: Iterable[str | None], *, is_simulated: bool) -> str:
    """Returns the kind of device under which a baseline stores a run on devices with these names."""
    models = " and ".join(sorted({name or "GPU" for name in names}))
    return f"simulated {models}" if is_simulated else models


def is_packed(report: Report) -> bool:
    """Whether the tests ran under `--pack`. Times of packed runs are comparable only with each other."""
    return report.is_packed or report.packing is not None


def has_overlapping_tests(report: Report) -> bool:
    """Whether any tests ran in parallel, as they do under xdist.

    Ranks that run the same test do not count as overlapping.
    """
    latest_ends_ns: dict[int | None, int] = {}  # by rank
    for test in report.tests:
        if test.start_ns < latest_ends_ns.get(test.rank, 0) - _ROUNDING_NS:
            return True
        latest_ends_ns[test.rank] = test.end_ns
    return False


def build_id(report: Report) -> str | None:
    """Returns the id of the CI build. Reports of the first release have the id only in the job's URL."""
    if report.job.build_id:
        return report.job.build_id
    in_url = _BUILD_IN_URL.search(report.job.url) if report.job.url else None
    return in_url[1] if in_url else None


def run_ids(report: Report) -> frozenset[Hashable]:
    """Returns an identifier for each of the report's runs. Empty if another tool has removed the run ids."""
    jobs = [report.job, *(run.job for run in report.runs[1:])]  # `report.job` is the job of the first run.
    return frozenset(
        (run.run_id, job_identity(job)) for run, job in zip(report.runs, jobs, strict=False) if run.run_id
    )


def job_identity(job: JobReport) -> Hashable:
    """Returns the values that distinguish one CI job from another."""
    return job.id, job.name, job.host


def has_passed(report: Report) -> bool:
    """Whether the job is known to have succeeded."""
    if report.exit_status == 0:
        return True
    if not report.runs:
        return False
    return all(run.exit_status == 0 or run.job_status == "success" for run in report.runs)


def why_incomplete(report: Report) -> str | None:
    """Returns why the figures may not cover a whole job, worded to follow "the run". None if they do."""
    if report.state == "running":
        return "had not ended"
    if report.state == "killed" or report.has_killed_run:
        return "lost its sampler before the end"
    if _has_failed(report):
        return "failed"
    if report.unfinished_tests:
        return f"left {count(len(report.unfinished_tests), 'test')} unfinished"
    if not has_passed(report) and _has_failed_part(report):
        return "had a test or a command that failed"
    if report.is_cut_at_limit:
        return "is too long to be read whole"
    return None


def why_no_baseline(report: Report) -> str | None:
    """Returns why a run does not qualify for a baseline, worded to follow "the run". None if it does."""
    if why := why_incomplete(report):
        return why
    if not has_passed(report):
        return "is not known to have passed; give 'ci-gpu stop' an --exit-status"
    if not report.devices:
        return "sampled no GPU"
    if report.devices_outside_mask:
        return "worked outside its mask"
    if any(map(may_show_a_neighbour, report.devices)):
        return "may show a neighbour's use of a GPU"
    has_counters = any(test.memory_own_bytes for test in report.tests)
    if has_counters or is_memory_known(report):
        return None
    return "has too few samples of memory"


def _has_failed(report: Report) -> bool:
    if report.verdict or report.exit_status:
        return True
    return any(run.has_failed for run in report.runs)


def _has_failed_part(report: Report) -> bool:
    return report.has_failed_command or any(test.has_failed for test in report.tests)
