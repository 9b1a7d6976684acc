"""The cause `node_fault`: a device's hardware failed, and the job with it."""

from collections.abc import Sequence
from functools import cache, partial

from ci_gpu.analysis.evidence import in_tests, moment, shows_use
from ci_gpu.analysis.verdict.failed_run import FailedRun, distinct, ranks_of, time_of
from ci_gpu.analysis.verdict.first_cause import lacks_memory
from ci_gpu.model.meters import known
from ci_gpu.model.phrasing import quoted
from ci_gpu.model.records import Fault
from ci_gpu.model.units import NS_PER_S, format_duration_ns
from ci_gpu.report.types import TestReport, Verdict

# How late a fault may be noticed. The driver's events arrive at once, but health is only polled.
_EVENT_DELAY_NS = NS_PER_S
_HEALTH_DELAY_NS = 12 * NS_PER_S


def verdict(failed: FailedRun) -> Verdict | None:
    """Blames the first hardware fault that was followed by failed tests, or by the job's own failure."""
    hardware_faults = [fault for fault in failed.evidence.faults if fault.blame == "hardware"]
    faults = [fault for fault in hardware_faults if failed.covers(fault.time_ns)]
    passed_on = cache(partial(_passed_on, failed))  # saves a pass over the tests for each fault
    for fault in faults:
        passed = passed_on(fault.uuid)
        victims = _victims(failed, fault, passed)
        if failed.tests and not victims:
            continue
        # A test that began after the fault, and passed, shows that the device still worked.
        failure_ns = victims[0].start_ns if victims else failed.end_ns
        if not any(fault.time_ns < test.start_ns < failure_ns for test in passed):
            return _blaming(failed, fault, victims, faults)
    return None


def hang_verdict(failed: FailedRun) -> Verdict | None:
    """Blames the node if ROCm ended a process because its GPU had stopped answering."""
    failures = failed.caused_by("gpu_hang")
    if not failures:
        return None
    error = failures[0].error
    ids = failed.tests_of(failures)
    other_failures = failed.other_failures([*ids, *failed.victims_of(error)])
    return Verdict(
        "node_fault",
        retry=not other_failures,
        message=f"The node failed{in_tests(ids)}: ROCm reported that a GPU hung. {_advice(other_failures)}",
        tests=ids,
        uuids=distinct(known(failure.uuid for failure in failures)),
        kind="gpu_hang",
        ranks=ranks_of([error]),
        when=time_of(error),
    )


def _passed_on(failed: FailedRun, uuid: str) -> list[TestReport]:
    """The tests that passed on that device, or on any device if the job never used that one."""
    passed = (test for test in failed.report.tests if test.outcome == "passed" and test.memory_need_bytes)
    unused_uuids = [
        device.uuid for device in failed.report.devices if device.samples and not shows_use(device)
    ]
    if uuid in unused_uuids:
        return list(passed)
    return [test for test in passed if test.fullest_uuid == uuid]


def _victims(failed: FailedRun, fault: Fault, passed: Sequence[TestReport]) -> list[TestReport]:
    """The tests that may have gone wrong because of the fault."""
    delay_ns = _EVENT_DELAY_NS if fault.kind in ("xid", "lost") else _HEALTH_DELAY_NS
    since_ns = fault.time_ns - delay_ns - 2 * failed.run.interval_ns
    # If a test passed on the device before the fault, the fault cannot explain failures from before that
    # test.
    for test in passed:
        if test.end_ns < fault.time_ns and not test.overlapped:
            since_ns = max(since_ns, test.start_ns)
    short_of_memory = {each.error.test for each in failed.failures if lacks_memory(failed.evidence, each)}
    return [test for test in failed.tests if test.end_ns >= since_ns and test.id not in short_of_memory]


def _blaming(
    failed: FailedRun, fault: Fault, victims: Sequence[TestReport], faults: Sequence[Fault]
) -> Verdict:
    ids = distinct(test.id for test in victims)
    other_failures = failed.other_failures(ids)
    message = (
        f"The node failed{in_tests(ids)}: {failed.evidence.name(fault.uuid)} had a hardware fault at "
        f"{format_duration_ns(fault.time_ns)} ({quoted(fault.message)}). {_advice(other_failures)}"
    )
    return Verdict(
        "node_fault",
        retry=not other_failures,
        message=message,
        tests=ids,
        uuids=distinct(fault.uuid for fault in faults),
        kind=fault.kind,
        when=moment(fault.time_ns),
    )


def _advice(other_failures: str) -> str:
    if other_failures:
        return f"Have it checked.{other_failures}"
    return "Rerun the job on another, and have this one checked."
