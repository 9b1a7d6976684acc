"""The causes of a failure, but for a device's memory. Each gives None unless it has evidence."""

import signal

from ci_gpu.analysis.findings.evidence import shows_use
from ci_gpu.analysis.verdict.failed_run import FailedRun, in_tests
from ci_gpu.analysis.verdict.out_of_memory import lacks_memory
from ci_gpu.model.records import Failure, Fault
from ci_gpu.model.units import format_duration_ns, format_size
from ci_gpu.report.names import count, listing, quoted
from ci_gpu.report.types import DeviceReport, Stall, TestReport, Verdict
from ci_gpu.settings import thresholds

_ERRORS = {
    "cublas_allocation": "a failed cuBLAS allocation though memory was free, as after a bad index",
    "killed": "a subprocess that was killed",
    "illegal_access": "an illegal memory access",
    "device_assert": "a device-side assertion",
    "ecc_error": "an uncorrectable ECC error, of which the driver told the sampler nothing",
    "kernel_resources": "a kernel that asks for more resources than this model of GPU has",
}


def node_fault(failed: FailedRun) -> Verdict | None:
    faults = [f for f in failed.evidence.faults if f.blame == "hardware" and failed.covers(f.time_ns)]
    short_of_memory = {each.error.test for each in failed.errors if lacks_memory(failed, each)}
    for fault in faults:
        is_prompt = fault.kind in ("xid", "lost")
        noticed_within_ns = thresholds.EVENT_DELAY_NS if is_prompt else thresholds.HEALTH_DELAY_NS
        since_ns = fault.time_ns - noticed_within_ns - 2 * failed.run.interval_ns
        # A test that failed before another passed on that device did not fail of this.
        passed = _passed_on(failed, fault.uuid)
        since_ns = max(
            [
                since_ns,
                *(test.start_ns for test in passed if test.end_ns < fault.time_ns and not test.overlapped),
            ]
        )
        later = [t for t in failed.tests if t.end_ns >= since_ns and t.id not in short_of_memory]
        if (later or not failed.tests) and not _has_worked_since(failed, fault, passed, later):
            ids = [test.id for test in later]
            besides = failed.besides(ids)
            advice = "Have it checked." if besides else "Rerun the job on another, and have this one checked."
            message = (
                f"The node failed{in_tests(ids)}: {failed.name(fault.uuid)} had a hardware fault at "
                f"{format_duration_ns(fault.time_ns)} ({quoted(fault.message)}). {advice}{besides}"
            )
            uuids = tuple(dict.fromkeys(each.uuid for each in faults))
            return Verdict("node_fault", not besides, message, tuple(ids), uuids)
    return None


def _passed_on(failed: FailedRun, uuid: str) -> list[TestReport]:
    """The tests that passed on that device, or on any if the job did without that one."""
    is_unused = any(d.uuid == uuid and d.samples and not shows_use(d) for d in failed.report.devices)
    return [
        test
        for test in failed.report.tests
        if test.outcome == "passed" and test.memory_need_bytes and (is_unused or test.fullest_uuid == uuid)
    ]


def _has_worked_since(
    failed: FailedRun, fault: Fault, passed: list[TestReport], later: list[TestReport]
) -> bool:
    """Whether one of those began between the fault and the first failure after it."""
    until_ns = later[0].start_ns if later else failed.end_ns
    return any(fault.time_ns < test.start_ns < until_ns for test in passed)


def host_out_of_memory(failed: FailedRun) -> Verdict | None:
    advice = "give the job more RAM, or run fewer processes at once."
    if refused := [each.error for each in failed.errors if each.error.failure == "host_out_of_memory"]:
        ids = list(dict.fromkeys(error.test for error in refused))
        asked_bytes = refused[0].requested_bytes
        asked = f", asking for {format_size(asked_bytes)}" if asked_bytes else ""
        message = f"The host's memory ran out{in_tests(ids)}{asked}: {advice}{failed.besides(ids)}"
        if not any(
            lacks_memory(failed, each) and each.error.time_ns < refused[0].time_ns for each in failed.errors
        ):
            return Verdict("host_out_of_memory", False, message, tuple(ids))
    # The cgroup may be a neighbour's too, so the job must itself have lost a process at that time.
    killed = {each.error.test for each in failed.errors if each.error.failure == "killed"}
    victims = [test for test in failed.tests if test.died or test.id in killed]
    may_be_killed = failed.run.exit_status in (None, 128 + signal.SIGKILL) and not failed.run.was_cancelled
    for kill_ns in filter(failed.covers, failed.report.oom_kills_ns):
        within_ns = thresholds.OOM_KILL_WITHIN_NS + failed.run.interval_ns
        ids = [test.id for test in victims if test.start_ns <= kill_ns <= test.end_ns + within_ns]
        if ids or (may_be_killed and not failed.failed_tests and failed.end_ns - kill_ns <= within_ns):
            ids = ids or [test.id for test in failed.tests]
            message = (
                f"The host's memory ran out{in_tests(ids)}, and the kernel killed a process at "
                f"{format_duration_ns(kill_ns)}: {advice}{failed.besides(ids)}"
            )
            return Verdict("host_out_of_memory", False, message, tuple(ids))
    return None


def stall(failed: FailedRun) -> Verdict | None:
    for each in (failed.report.latest_stall, failed.report.stall):
        if each and failed.covers(each.end_ns):
            middle_ns = (each.start_ns + each.end_ns) // 2
            hung = [test for test in failed.tests if test.start_ns <= middle_ns <= test.end_ns]
            ends_ns = [test.end_ns for test in hung] or [failed.run.cancelled_ns or failed.end_ns]
            if _lasted_until(each, min(ends_ns), failed.run.interval_ns) and (
                hung or not failed.failed_tests
            ):
                ids = [test.id for test in hung]
                held = each.held
                message = (
                    f"The job hung{in_tests(ids)}: nothing changed for "
                    f"{format_duration_ns(each.duration_ns)} while {failed.name(held.uuid)} held "
                    f"{format_size(held.memory_used_bytes or 0)} at {held.utilization:.0f}% utilization. "
                    f"Dump the stacks with --on-stall.{failed.besides(ids)}"
                )
                return Verdict("stall", False, message, tuple(ids), (held.uuid,))
    return None


def _lasted_until(found: Stall, end_ns: int, interval_ns: int) -> bool:
    """Work that went on after it shows that it was a rest. Dying takes a moment too."""
    dying_ns = min(thresholds.MOST_DYING_NS, found.duration_ns // 2)
    return end_ns - found.end_ns <= dying_ns + 2 * interval_ns


def _fault_of_unknown_owner(failed: FailedRun) -> Fault | None:
    unknown = {device.uuid for device in failed.report.devices if device.owner_is_unknown}
    faults = (f for f in failed.report.faults if f.blame == "hardware" and f.uuid in unknown)
    return next((fault for fault in faults if failed.covers(fault.time_ns)), None)


def _test_before_late_error(failed: FailedRun, error: Failure) -> TestReport | None:
    """A kernel's error is raised by the next call to the driver, which may be the next test's."""
    victim = next((test for test in failed.tests if test.id == error.test), None)
    if error.failure not in ("device_assert", "illegal_access") or victim is None or victim.worker is None:
        return None
    earlier = [t for t in failed.report.tests if t.worker == victim.worker and t.start_ns < victim.start_ns]
    return earlier[-1] if earlier else None


def _contested_exclusive_device(failed: FailedRun) -> DeviceReport | None:
    """A device that takes one process, if a test failed while more processes than devices ran tests."""
    devices = failed.report.devices
    if not any(test.overlapped for test in failed.failed_tests):
        return None
    if len({test.worker for test in failed.report.tests if test.overlapped}) <= len(devices):
        return None
    return next((d for d in devices if d.inventory.get("compute_mode") == "Exclusive_Process"), None)


def other(failed: FailedRun) -> Verdict:
    run = failed.run
    tests = failed.failed_tests
    if run.end_reason is None:
        sentences = ["The sampler was killed, so how the job ended is unknown."]
    else:
        status = f" with exit status {run.exit_status}" if run.exit_status else ""
        sentences = [f"The job {'was cancelled' if failed.run.was_cancelled else 'failed'}{status}."]
    if tests:
        sentences.append(f"{count(len(tests), 'test')} failed: {listing([quoted(t.id) for t in tests], 2)}.")
    if error := next((each.error for each in failed.errors if each.error.failure in _ERRORS), None):
        sentences.append(f"Test {quoted(error.test)} ended on {_ERRORS[error.failure]}.")
        if suspect := _test_before_late_error(failed, error):
            sentences.append(
                f"Such an error can surface late: {quoted(suspect.id)} ran before it in that process."
            )
    exclusive = _contested_exclusive_device(failed)
    if exclusive:
        sentences.append(
            f"{failed.name(exclusive.uuid)} is in the compute mode Exclusive_Process, which allows "
            "one process at a time, and tests ran side by side: run one worker on it, or use --pack."
        )
    if unfinished := [quoted(test.id) for test in failed.tests if not test.has_failed]:
        sentences.append(f"Still running then: {listing(unfinished, 2)}.")
    doubtful = _fault_of_unknown_owner(failed)
    if doubtful:
        sentences.append(
            f"{failed.name(doubtful.uuid)} had a hardware fault, but whether it is the job's is unknown."
        )
    if kills_ns := list(filter(failed.covers, failed.report.oom_kills_ns)):
        when = format_duration_ns(kills_ns[-1])
        sentences.append(f"At {when} the kernel killed a process for lack of memory, perhaps not this job's.")
    elif not error and not doubtful and not exclusive:
        sentences.append("Nothing that was measured explains it.")
    return Verdict("other", False, " ".join(sentences), tuple(test.id for test in failed.tests))
