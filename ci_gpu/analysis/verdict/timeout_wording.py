"""The phrases about time limits that several verdicts and findings share."""

from ci_gpu.ci.systems import system_title
from ci_gpu.model.job import GIVEN_BY_USER, GIVEN_BY_WRAPPER, TimeLimit
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.types import RunReport

_ORIGINS = {GIVEN_BY_USER: "", GIVEN_BY_WRAPPER: " under the command timeout"}


def describe_limit(limit: TimeLimit) -> str:
    """Names a limit, as "its time limit of 1h00m in Slurm"."""
    origin = _ORIGINS.get(limit.origin, f" in {system_title(limit.origin)}")
    return f"its time limit of {format_duration_ns(limit.duration_ns)}{origin}"


def ending_sentence(run: RunReport) -> str:
    """Says that ci-gpu ended the job, after a space. It is empty if ci-gpu did not."""
    if run.terminated_ns is None:
        return ""
    if run.deadline_ns is None or run.deadline_ns <= run.terminated_ns:
        return " ci-gpu ended the job."
    saved = format_duration_ns(run.deadline_ns - run.terminated_ns)
    return f" ci-gpu ended the job, {saved} before its time limit."
