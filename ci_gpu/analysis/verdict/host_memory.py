"""The cause `host_out_of_memory`: a host allocation failed, or the kernel killed a process of the job."""

import signal
from collections.abc import Sequence

from ci_gpu.analysis.evidence import in_tests, moment
from ci_gpu.analysis.verdict.failed_run import FailedRun, distinct, ranks_of, time_of
from ci_gpu.model.records import Failure
from ci_gpu.model.units import NS_PER_S, format_duration_ns, format_size
from ci_gpu.report.types import Verdict

# A kill is blamed only if the test or the job ended within this time after it.
_KILL_WITHIN_NS = 10 * NS_PER_S
_REPORTED_WITHIN_NS = 45 * NS_PER_S  # torchrun first gives the other ranks 30 s to end
_KILLED_EXIT_STATUS = 128 + signal.SIGKILL


def allocation_verdict(failed: FailedRun) -> Verdict | None:
    """Blames the host's memory, if the first cause is a failed allocation of it."""
    failures = failed.caused_by("host_out_of_memory")
    if not failures:
        return None
    first = failures[0].error
    asked = f", asking for {format_size(first.requested_bytes)}" if first.requested_bytes else ""
    verdict = _blaming(failed, failed.tests_of(failures), asked, victims=failed.victims_of(first))
    ranks = ranks_of(failure.error for failure in failures)
    return verdict._replace(kind="allocation_failed", ranks=ranks, when=time_of(first))


def kill_verdict(failed: FailedRun) -> Verdict | None:
    """Blames an OOM kill only if the job lost a process then, since the job's cgroup may be shared."""
    killed = [failure.error for failure in failed.failures if failure.error.failure == "killed"]
    killed_ids = {error.test for error in killed}
    victims = [test for test in failed.tests if test.died or test.id in killed_ids]
    within_ns = _KILL_WITHIN_NS + failed.run.interval_ns
    for kill_ns in failed.oom_kills_ns:
        tests = [test for test in victims if test.start_ns <= kill_ns <= test.end_ns + within_ns]
        reported = [error for error in killed if not error.test and _follows_kill(error, kill_ns)]
        has_ended_job = failed.end_ns - kill_ns <= within_ns and _may_have_been_killed(failed)
        if tests or reported or has_ended_job:
            ids = distinct(test.id for test in tests) or failed.tests_of([])
            detail = f", and the kernel killed a process at {format_duration_ns(kill_ns)}"
            verdict = _blaming(failed, ids, detail)
            return verdict._replace(kind="oom_kill", ranks=ranks_of(reported), when=moment(kill_ns))
    return None


def _follows_kill(error: Failure, kill_ns: int) -> bool:
    """Whether a launcher's report of a killed process can be of this kill. Kills are noticed a tick late."""
    return -_KILL_WITHIN_NS <= error.time_ns - kill_ns <= _REPORTED_WITHIN_NS


def _may_have_been_killed(failed: FailedRun) -> bool:
    """Whether the job's own command may have ended by SIGKILL, with nothing else to explain its failure."""
    if failed.run.was_cancelled or failed.failed_tests:
        return False
    return failed.run.exit_status in (None, _KILLED_EXIT_STATUS)


def _blaming(failed: FailedRun, ids: Sequence[str], detail: str, victims: Sequence[str] = ()) -> Verdict:
    message = (
        f"The host's memory ran out{in_tests(ids)}{detail}: give the job more RAM, "
        f"or run fewer processes at once.{failed.other_failures([*ids, *victims])}"
    )
    return Verdict("host_out_of_memory", retry=False, message=message, tests=tuple(ids))
