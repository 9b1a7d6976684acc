"""Tells which job and build a report belongs to, and whether its run can serve as a baseline."""

import re
from collections.abc import Hashable, Iterable
from itertools import pairwise

from ci_gpu.report.coverage import is_memory_known
from ci_gpu.report.names import count
from ci_gpu.report.types import JobReport, Report
from ci_gpu.report.unknown_owners import may_show_a_neighbour

_ROUNDING_NS = 2_000_000  # of the times in a JSON report
_BUILD_IN_URL = re.compile(r"/(?:actions/runs|builds)/(\d+)")


def job_key(report: Report) -> str:
    """Returns the key by which a job's runs are compared. The first release gave a job only a name."""
    return report.job.key or report.job.name or ""


def device_names(report: Report) -> str:
    """Names the models of a run's devices, as in "NVIDIA H100 and NVIDIA L4"."""
    return kind_of((device.name for device in report.devices), is_simulated=False)


def device_kind(report: Report) -> str:
    """Returns the kind of device under which a baseline keeps this run."""
    return kind_of((device.name for device in report.devices), is_simulated=report.simulated)


def kind_of(names: Iterable[str | None], *, is_simulated: bool) -> str:
    """Returns the kind of device under which a baseline keeps a run on devices with these names."""
    models = " and ".join(sorted({name or "GPU" for name in names}))
    return f"simulated {models}" if is_simulated else models


def is_packed(report: Report) -> bool:
    """Whether its tests ran under `--pack`, so that its times compare only with those of other such runs."""
    return report.is_packed or report.packing is not None


def has_overlapping_tests(report: Report) -> bool:
    """Whether any test ran beside another, as they do under xdist."""
    return any(later.start_ns < test.end_ns - _ROUNDING_NS for test, later in pairwise(report.tests))


def build_id(report: Report) -> str | None:
    """Returns the id of the CI build. The first release had it only in the job's URL."""
    if report.job.build_id:
        return report.job.build_id
    in_url = _BUILD_IN_URL.search(report.job.url) if report.job.url else None
    return in_url[1] if in_url else None


def run_ids(report: Report) -> frozenset[Hashable]:
    """Identifies each of the report's runs. It is empty if another tool has dropped their ids."""
    jobs = [report.job, *(run.job for run in report.runs[1:])]  # the report's job is its first run's
    return frozenset(
        (run.run_id, job_identity(job)) for run, job in zip(report.runs, jobs, strict=False) if run.run_id
    )


def job_identity(job: JobReport) -> Hashable:
    """Returns what tells one CI job from another."""
    return job.id, job.name, job.host


def has_passed(report: Report) -> bool:
    """Whether the job is known to have ended well."""
    if report.exit_status == 0:
        return True
    if not report.runs:
        return False
    return all(run.exit_status == 0 or run.job_status == "success" for run in report.runs)


def why_cut(report: Report) -> str | None:
    """Says why the figures may not be those of a whole job, in words that follow "the run"."""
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
    """Says why a run may not go into a baseline, in words that follow "the run". None if it may."""
    if why := why_cut(report):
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
