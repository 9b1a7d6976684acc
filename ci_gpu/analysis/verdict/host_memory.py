"""The cause `host_out_of_memory`: a host allocation failed, or the kernel killed a process of the job."""

import signal

from ci_gpu.analysis.evidence import in_tests
from ci_gpu.analysis.verdict.failed_run import FailedRun
from ci_gpu.analysis.verdict.out_of_memory import lacks_memory
from ci_gpu.model.units import NS_PER_S, format_duration_ns, format_size
from ci_gpu.report.types import Verdict

# A kill is blamed only if the test or the job ended within this time after it.
_KILL_WITHIN_NS = 10 * NS_PER_S
_KILLED_EXIT_STATUS = 128 + signal.SIGKILL


def verdict(failed: FailedRun) -> Verdict | None:
    """Blames the host's memory, if a test's error or a kill by the kernel shows that it ran out."""
    return _failed_allocation(failed) or _kill(failed)


def _failed_allocation(failed: FailedRun) -> Verdict | None:
    errors = [failure.error for failure in failed.failures if failure.error.failure == "host_out_of_memory"]
    if not errors:
        return None
    first = errors[0]
    earlier_failures = [failure for failure in failed.failures if failure.error.time_ns < first.time_ns]
    if any(lacks_memory(failed, failure) for failure in earlier_failures):
        return None  # a device's memory ran out first
    asked = f", asking for {format_size(first.requested_bytes)}" if first.requested_bytes else ""
    return _blaming(failed, list(dict.fromkeys(error.test for error in errors)), asked)


def _kill(failed: FailedRun) -> Verdict | None:
    """Blames an OOM kill only if the job lost a process then, since the job's cgroup may be shared."""
    killed_ids = {failure.error.test for failure in failed.failures if failure.error.failure == "killed"}
    victims = [test for test in failed.tests if test.died or test.id in killed_ids]
    within_ns = _KILL_WITHIN_NS + failed.run.interval_ns
    for kill_ns in failed.oom_kills_ns:
        detail = f", and the kernel killed a process at {format_duration_ns(kill_ns)}"
        ids = [test.id for test in victims if test.start_ns <= kill_ns <= test.end_ns + within_ns]
        if ids:
            return _blaming(failed, ids, detail)
        if failed.end_ns - kill_ns <= within_ns and _may_have_been_killed(failed):
            return _blaming(failed, [test.id for test in failed.tests], detail)
    return None


def _may_have_been_killed(failed: FailedRun) -> bool:
    """Whether the job's own command may have ended by SIGKILL, with nothing else to explain its failure."""
    if failed.run.was_cancelled or failed.failed_tests:
        return False
    return failed.run.exit_status in (None, _KILLED_EXIT_STATUS)


def _blaming(failed: FailedRun, ids: list[str], detail: str) -> Verdict:
    message = (
        f"The host's memory ran out{in_tests(ids)}{detail}: give the job more RAM, "
        f"or run fewer processes at once.{failed.other_failures(ids)}"
    )
    return Verdict("host_out_of_memory", retry=False, message=message, tests=tuple(ids))
