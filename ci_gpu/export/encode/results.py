"""The span attributes that describe how a job or a test ended. `error.type` sets the status to Error."""

from ci_gpu.export.encode.spans import RawAttributes
from ci_gpu.report.types import Report, RunReport, TestReport, Verdict

_RESULT = "cicd.pipeline.task.run.result"
_TEST_RESULTS: dict[str | None, str] = {
    "passed": "success",
    "xfailed": "success",
    "xpassed": "success",
    "skipped": "skip",
}


def job_result(report: Report) -> RawAttributes:
    """The job's findings, its verdict, and its result in OpenTelemetry's conventions."""
    codes = [finding.code for finding in report.findings]
    return {
        "ci.gpu.findings": ",".join(codes) if codes else None,
        **{f"ci.gpu.finding.{finding.code}": finding.message for finding in report.findings},
        **(_verdict_attributes(report.verdict) if report.verdict else {}),
        **_run_result(report.runs[-1], report.verdict),
    }


def result_of_test(test: TestReport, error_kind: str | None) -> RawAttributes:
    """A test's outcome, as pytest gives it and in OpenTelemetry's conventions."""
    outcome = test.outcome if test.finished else "unfinished"
    if not test.has_failed and test.outcome != "rerun":
        return {
            "test.case.result.status": "pass" if test.outcome == "passed" else None,
            "ci.gpu.test.outcome": outcome,
            _RESULT: _TEST_RESULTS.get(test.outcome),
        }
    if error_kind is None:
        error_kind = "died" if test.outcome is None else test.outcome
    return {
        "test.case.result.status": "fail",
        "ci.gpu.test.outcome": outcome,
        _RESULT: "failure",
        "error.type": error_kind,
    }


def _verdict_attributes(verdict: Verdict) -> RawAttributes:
    return {
        "ci.gpu.verdict.cause": verdict.cause,
        "ci.gpu.verdict.kind": verdict.kind,
        "ci.gpu.verdict.ranks": ",".join(map(str, verdict.ranks)) if verdict.ranks else None,
        "ci.gpu.verdict.retry": verdict.retry,
        "ci.gpu.verdict.message": verdict.message,
        "ci.gpu.verdict.test": verdict.tests[0] if verdict.tests else None,
        "ci.gpu.verdict.uuid": verdict.uuids[0] if verdict.uuids else None,
    }


def _run_result(run: RunReport, verdict: Verdict | None) -> RawAttributes:
    if run.has_failed:
        return _failure_result(run, verdict) if verdict else {}
    if run.exit_status == 0 or run.job_status == "success":
        return {_RESULT: "success"}
    return {}  # the result is unknown, for example because the sampler was killed


def _failure_result(run: RunReport, verdict: Verdict) -> RawAttributes:
    if verdict.cause == "other" and run.was_cancelled:
        return {_RESULT: "cancellation"}
    if verdict.kind == "job_timeout":
        return {_RESULT: "timeout", "error.type": verdict.cause}
    # In OpenTelemetry's conventions, a "failure" is caused by the job, and an "error" by the CI system.
    return {_RESULT: "error" if verdict.retry else "failure", "error.type": verdict.cause}
