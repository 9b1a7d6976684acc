"""Which runs are the same, which belong together, and which can be compared."""

import re
from collections.abc import Hashable, Iterable
from itertools import pairwise

from ci_gpu.report.coverage import is_memory_known
from ci_gpu.report.names import count
from ci_gpu.report.types import JobReport, Report
from ci_gpu.report.unknown_owners import may_show_a_neighbour

_ROUNDING_NS = 2_000_000  # of the times in a JSON report
_CUT_SHORT = {"killed": "lost its sampler before the end", "running": "had not ended"}


def job_key(report: Report) -> str:
    """The first release gave a job only a name."""
    return report.job.key or report.job.name or ""


def device_names(report: Report) -> str:
    return kind_of((device.name for device in report.devices), is_simulated=False)


def device_kind(report: Report) -> str:
    return kind_of((device.name for device in report.devices), is_simulated=report.simulated)


def kind_of(names: Iterable[str | None], *, is_simulated: bool) -> str:
    return "simulated " * is_simulated + " and ".join(sorted({name or "GPU" for name in names}))


def is_packed(report: Report) -> bool:
    """Its times compare only with those of other such runs."""
    return report.is_packed or report.packing is not None


def has_overlapping_tests(report: Report) -> bool:
    """Whether any test ran beside another, as they do under xdist."""
    return any(later.start_ns < test.end_ns - _ROUNDING_NS for test, later in pairwise(report.tests))


def build_id(report: Report) -> str | None:
    in_url = re.search(r"/(?:actions/runs|builds)/(\d+)", report.job.url or "")
    return report.job.build_id or (in_url[1] if in_url else None)


def run_ids(report: Report) -> frozenset[Hashable]:
    """Empty if another tool has dropped them. The report's job is its first run's."""
    jobs = [report.job, *(run.job for run in report.runs[1:])]
    return frozenset(
        (run.run_id, who(job)) for run, job in zip(report.runs, jobs, strict=False) if run.run_id
    )


def who(job: JobReport) -> Hashable:
    return job.id, job.name, job.host


def why_cut(report: Report) -> str | None:
    """Why its figures may not be those of a whole job, to follow "the run"."""
    if report.state in _CUT_SHORT or report.has_killed_run:
        return _CUT_SHORT.get(report.state, _CUT_SHORT["killed"])
    if report.verdict or report.exit_status or any(run.has_failed for run in report.runs):
        return "failed"
    if report.unfinished_tests:
        return f"left {count(len(report.unfinished_tests), 'test')} unfinished"
    if not has_passed(report) and (
        report.has_failed_command or any(test.has_failed for test in report.tests)
    ):
        return "had a test or a command that failed"
    return "is too long to be read whole" if report.is_cut_at_limit else None


def has_passed(report: Report) -> bool:
    ends = [run.exit_status == 0 or run.job_status == "success" for run in report.runs]
    return report.exit_status == 0 or (bool(ends) and all(ends))


def why_no_baseline(report: Report) -> str | None:
    """Why it may not go into a baseline."""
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
    return None if has_counters or is_memory_known(report) else "has too few samples of memory"
