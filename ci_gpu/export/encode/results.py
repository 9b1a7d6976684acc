"""How a job or a test ended, as the attributes of its span. One with `error.type` has the status Error."""

from ci_gpu.export.encode.spans import RawAttributes
from ci_gpu.report.types import Report, TestReport

_RESULT = "cicd.pipeline.task.run.result"
_TEST_RESULTS = {"passed": "success", "xfailed": "success", "xpassed": "success", "skipped": "skip"}
_TEST_STATUSES = {"passed": "pass"}


def job_result(report: Report) -> RawAttributes:
    run = report.runs[-1]
    verdict = report.verdict
    attributes: dict[str, str | bool | None] = {
        "ci.gpu.findings": ",".join(finding.code for finding in report.findings) or None,
        **{f"ci.gpu.finding.{finding.code}": finding.message for finding in report.findings},
    }
    if verdict:
        attributes |= {
            "ci.gpu.verdict.cause": verdict.cause,
            "ci.gpu.verdict.retry": verdict.retry,
            "ci.gpu.verdict.message": verdict.message,
            "ci.gpu.verdict.test": next(iter(verdict.tests), None),
            "ci.gpu.verdict.uuid": next(iter(verdict.uuids), None),
        }
    if not (verdict and run.has_failed):  # of a job whose sampler was killed, the result is unknown
        has_passed = run.exit_status == 0 or run.job_status == "success"
        return attributes | {_RESULT: "success" if has_passed else None}
    if verdict.cause == "other" and run.was_cancelled:
        return attributes | {_RESULT: "cancellation"}
    # In the conventions, a failure is the job's own and an error is its CI system's.
    return attributes | {_RESULT: "error" if verdict.retry else "failure", "error.type": verdict.cause}


def result_of_test(test: TestReport, error_kind: str | None) -> RawAttributes:
    has_failed = test.has_failed or test.outcome == "rerun"
    return {
        "test.case.result.status": "fail" if has_failed else _TEST_STATUSES.get(test.outcome or ""),
        "ci.gpu.test.outcome": test.outcome if test.finished else "unfinished",
        _RESULT: "failure" if has_failed else _TEST_RESULTS.get(test.outcome or ""),
        "error.type": (error_kind or test.outcome or "died") if has_failed else None,
    }
