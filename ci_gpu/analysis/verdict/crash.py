"""The cause `crash`: a kernel faulted, or a process died of a signal such as SIGSEGV."""

import signal

from ci_gpu.analysis.evidence import in_tests, moment
from ci_gpu.analysis.verdict.failed_run import FailedRun, distinct, ranks_of, subject_of, time_of
from ci_gpu.inprocess.endings import CRASH_SIGNALS
from ci_gpu.inprocess.symptoms import from_exit_status
from ci_gpu.model.meters import known
from ci_gpu.model.phrasing import count, quoted
from ci_gpu.model.records import Failure
from ci_gpu.report.types import TestReport, Verdict

_KERNEL_FAULTS = {"device_assert": "a device-side assertion", "illegal_access": "an illegal access to memory"}
_FIND_THE_KERNEL = {
    "device_assert": "Look for an index that is out of range, and rerun with CUDA_LAUNCH_BLOCKING=1.",
    "illegal_access": "Rerun with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer, to find the kernel.",
}
_FIND_THE_LINE = "Rerun with PYTHONFAULTHANDLER=1, or under gdb, to see where."
_ADVICE_BY_SIGNAL: dict[int, str] = {
    signal.SIGABRT: "Native code usually prints why it aborts: read the end of the output.",
    signal.SIGBUS: "Check that /dev/shm and the disk have room, and that no mapped file was cut short.",
    signal.SIGILL: "The build may use instructions that this node's CPU lacks.",
}


def kernel_verdict(failed: FailedRun) -> Verdict | None:
    """Blames a kernel's fault. It names the first test that failed, and not the tests that it poisoned."""
    failures = failed.caused_by(*_KERNEL_FAULTS)
    if not failures:
        return None
    error = failures[0].error
    tests = failed.tests_of(failures[:1])
    message = f"{subject_of(error)} hit {_KERNEL_FAULTS[error.failure]}."
    suspect = _test_before(failed, error)
    if suspect:
        message += f" Such an error can surface late: {quoted(suspect.id)} ran before it in that process."
    poisoned = [test for test in _poisoned_ids(failed, error) if test not in tests]
    if poisoned:
        message += (
            f" CUDA stays broken after such an error, so {count(len(poisoned), 'later test')} failed too, "
            f"starting with {quoted(poisoned[0])}."
        )
    other_failures = failed.other_failures([*tests, *poisoned, *failed.victims_of(error)])
    return Verdict(
        "crash",
        retry=False,
        message=f"{message} {_FIND_THE_KERNEL[error.failure]}{other_failures}",
        tests=(*tests, suspect.id) if suspect else tests,
        uuids=tuple(known([failures[0].uuid])),
        kind=error.failure,
        ranks=ranks_of([error]),
        when=time_of(error),
    )


def signal_verdict(failed: FailedRun) -> Verdict | None:
    """Blames the signal that ended a process of the job, or the job's own command."""
    failures = failed.caused_by("signal")
    error = failures[0].error if failures else None
    if error and error.signal and error.signal in CRASH_SIGNALS:
        tests = failed.tests_of(failures[:1])
        # A test that reports a signal has outlived it, so the signal was its subprocess's.
        subject = subject_of(error._replace(seen_in="exit") if error.seen_in == "test" else error)
        verdict = _blaming_signal(subject, error.signal, "")
        victims = failed.victims_of(error)
        alike = distinct(each.error.test for each in failures if each.error.signal == error.signal)
        later = [test for test in alike if test and test not in (*tests, *victims)]
        message = verdict.message
        if later:
            message += f" {count(len(later), 'more test')} failed in the same way."
        message += failed.other_failures([*tests, *victims, *later])
        return verdict._replace(message=message, tests=tests, ranks=ranks_of([error]), when=time_of(error))
    return _crash_of_command(failed)


def _crash_of_command(failed: FailedRun) -> Verdict | None:
    fields = from_exit_status(failed.run.exit_status) if failed.run.exit_status else None
    if fields is None or "signal" not in fields or failed.run.was_cancelled:
        return None
    if failed.first_cause and failed.first_cause.error.seen_in == "exit":
        return None  # a process often aborts while it shuts down after an exception
    tests = failed.tests_of([])
    verdict = _blaming_signal("The job's command", fields["signal"], in_tests(tests))
    message = verdict.message + failed.other_failures(tests)
    return verdict._replace(message=message, tests=tests, when=moment(failed.end_ns))


def _blaming_signal(subject: str, number: int, place: str) -> Verdict:
    advice = _ADVICE_BY_SIGNAL.get(number, _FIND_THE_LINE)
    message = f"{subject} crashed with {signal.Signals(number).name}{place}. {advice}"
    return Verdict("crash", retry=False, message=message, kind="signal")


def _test_before(failed: FailedRun, error: Failure) -> TestReport | None:
    """The previous test in the same process, which may have launched the faulty kernel.

    A kernel's error is raised only by the next call to the driver, which may be in a later test.
    """
    if error.seen_in != "test" or error.process is None:
        return None
    in_same_process = (test for test in failed.report.tests if test.process == error.process)
    previous = None
    for test in in_same_process:
        if test.end_ns < error.time_ns and test.outcome != "skipped":
            previous = test
    return previous if previous and previous.id != error.test else None


def _poisoned_ids(failed: FailedRun, error: Failure) -> tuple[str, ...]:
    """The tests that failed in the same process after the error."""
    in_same_process = (test for test in failed.failed_tests if test.process == error.process)
    return distinct(test.id for test in in_same_process if test.start_ns > error.time_ns)
