"""Explains why a job failed. The entry point is `explain_failure`, and each cause has its own module.

A cause is given only with evidence. If no cause has any, the cause is `other`.
"""

from ci_gpu.analysis.evidence import Evidence
from ci_gpu.analysis.interruptions import without_collateral
from ci_gpu.analysis.verdict import (
    crash,
    environment,
    host_memory,
    node_fault,
    other,
    out_of_memory,
    stall,
    timeout,
)
from ci_gpu.analysis.verdict.failed_run import FailedRun, distinct
from ci_gpu.analysis.verdict.unlinked_errors import unlinked_errors
from ci_gpu.report.types import RunReport, Verdict

# In order of precedence: the first cause with evidence becomes the verdict.
_CAUSES = (
    node_fault.verdict,
    host_memory.kill_verdict,
    # At most one of these five applies, since each asks for the kind of `FailedRun.first_cause`.
    node_fault.hang_verdict,
    host_memory.allocation_verdict,
    out_of_memory.verdict,
    crash.kernel_verdict,
    environment.verdict,
    stall.verdict,
    timeout.verdict,
    # A signal comes last, because watchdogs end a job that hangs with SIGABRT.
    crash.signal_verdict,
)
_MEASURED_BY_SAMPLER = (node_fault.verdict, host_memory.kill_verdict)
_UNPROVEN = "Nothing proves that this error is what made the job fail."
MAX_TESTS = 100


def explain_failure(evidence: Evidence) -> Verdict | None:
    """The verdict on the first failed run. None if no run failed and no sampler was killed."""
    run = _first_failed_run(evidence)
    if run is None:
        return None
    verdict = _first_with_evidence(FailedRun(evidence, run))
    return verdict._replace(tests=distinct(verdict.tests)[:MAX_TESTS])


def _first_failed_run(evidence: Evidence) -> RunReport | None:
    report = evidence.report
    runs = [run for run in without_collateral(report.runs) if run.has_failed]
    if report.state == "killed":
        runs += [run for run in report.runs if run.end_reason is None]
    if not runs:
        runs = [run for run in report.runs if _has_failed_without_status(evidence, run)]
    return runs[0] if runs else None


def _has_failed_without_status(evidence: Evidence, run: RunReport) -> bool:
    """Whether the run ended without being told the job's result, after a command or a test had failed."""
    if run.end_reason is None or run.exit_status is not None or run.job_status is not None:
        return False
    return run.failed_phase is not None or bool(FailedRun(evidence, run).failed_tests)


def _first_with_evidence(failed: FailedRun) -> Verdict:
    for cause in _CAUSES:
        verdict = cause(failed)
        if verdict and verdict.cause in ("stall", "timeout"):  # the job may have waited for a dead server
            return verdict._replace(message=" ".join([verdict.message, *unlinked_errors(failed)]))
        if verdict and _rests_on_guess(failed, cause):
            return verdict._replace(retry=False, message=f"{verdict.message} {_UNPROVEN}")
        if verdict:
            return verdict
    return other.verdict(failed)


def _rests_on_guess(failed: FailedRun, cause: object) -> bool:
    """Whether a cause blames an error that only circumstances link to the failure."""
    if cause in _MEASURED_BY_SAMPLER or failed.first_cause is None:
        return False
    return failed.first_cause.error.is_guess
