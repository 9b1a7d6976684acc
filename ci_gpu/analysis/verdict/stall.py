"""The cause `stall`: the job hung until something ended it."""

from ci_gpu.analysis.hangs.rests import lasted_until
from ci_gpu.analysis.hangs.wording import Diagnosis, describe_stall, diagnose_stall
from ci_gpu.analysis.interruptions import has_timed_out, interruption_ns
from ci_gpu.analysis.verdict.collective_timeout import timeout_verdict
from ci_gpu.analysis.verdict.failed_run import FailedRun, distinct
from ci_gpu.analysis.verdict.timeout_wording import ending_sentence
from ci_gpu.model.meters import known
from ci_gpu.report.types import Stall, TestReport, Verdict


def verdict(failed: FailedRun) -> Verdict | None:
    """Blames a collective that timed out, or a stall that lasted until a test or the job was ended."""
    stalls = known([failed.report.latest_stall, failed.report.stall])
    stall = next((stall for stall in stalls if _was_fatal(failed, stall)), None)
    diagnosis = diagnose_stall(stall) if stall else Diagnosis()
    if failed.run.terminated_ns is None and (timed_out := timeout_verdict(failed, diagnosis)):
        return timed_out
    if stall is None:
        return None
    if failed.run.terminated_ns is not None:  # the time that ending the job takes is no part of the hang
        stall = stall._replace(end_ns=min(stall.end_ns, failed.run.terminated_ns))
    ids = distinct(test.id for test in _hung_tests(failed, stall))
    has_hook = bool(failed.evidence.observed.python_processes)
    message = describe_stall(stall, ids, failed.evidence.name(stall.uuid), "hung", has_hook=has_hook)
    return Verdict(
        "stall",
        retry=False,
        message=message + ending_sentence(failed.run) + failed.other_failures(ids),
        tests=ids,
        uuids=(stall.uuid,),
        kind=diagnosis.kind,
        ranks=diagnosis.ranks,
        when=stall.when,
    )


def _was_fatal(failed: FailedRun, stall: Stall) -> bool:
    """Whether the stall lasted until a test or the job was ended."""
    if not failed.covers(stall.end_ns):
        return False
    if failed.run.terminated_ns is not None:
        return True
    hung = _hung_tests(failed, stall)
    if hung:
        return lasted_until(stall, min(test.end_ns for test in hung), failed.run.interval_ns)
    # Tests that failed outside the stall explain a failure better, unless the job had to be ended.
    if failed.failed_tests and not failed.run.was_cancelled and not has_timed_out(failed.run):
        return False
    return lasted_until(stall, interruption_ns(failed.run), failed.run.interval_ns)


def _hung_tests(failed: FailedRun, stall: Stall) -> list[TestReport]:
    return [test for test in failed.tests if test.was_running_at(stall.when.middle_ns)]
