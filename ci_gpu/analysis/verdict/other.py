"""The cause `other`: no cause is certain, so the verdict says how the job ended and gives any hints."""

from ci_gpu.analysis.verdict.failed_run import FailedRun
from ci_gpu.model.records import Failure
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.names import count, listing, quoted
from ci_gpu.report.types import TestReport, Verdict

_ERRORS = {
    "cublas_allocation": "a failed cuBLAS allocation though memory was free, as after a bad index",
    "killed": "a subprocess that was killed",
    "illegal_access": "an illegal memory access",
    "device_assert": "a device-side assertion",
    "ecc_error": "an uncorrectable ECC error, of which the driver told the sampler nothing",
    "kernel_resources": "a kernel that asks for more resources than this model of GPU has",
}


def verdict(failed: FailedRun) -> Verdict:
    """Describes a failure that no other cause explains."""
    hints_from_tests = [*_known_error(failed), *_contested_device(failed)]
    hints_from_node = [*_fault_of_unknown_owner(failed), *_oom_kill(failed)]
    sentences = [
        _how_it_ended(failed),
        *_failed_tests(failed),
        *hints_from_tests,
        *_unfinished_tests(failed),
        *hints_from_node,
    ]
    if not hints_from_tests and not hints_from_node:
        sentences.append("Nothing that was measured explains it.")
    ids = tuple(test.id for test in failed.tests)
    return Verdict("other", retry=False, message=" ".join(sentences), tests=ids)


def _how_it_ended(failed: FailedRun) -> str:
    run = failed.run
    if run.end_reason is None:
        return "The sampler was killed, so how the job ended is unknown."
    if not run.has_failed and not run.was_cancelled:
        command = f"The command of phase {quoted(run.failed_phase)} failed. " if run.failed_phase else ""
        return f"{command}The job's own exit status is unknown."
    outcome = "was cancelled" if run.was_cancelled else "failed"
    status = f" with exit status {run.exit_status}" if run.exit_status else ""
    return f"The job {outcome}{status}."


# Each of the following functions returns a list of sentences, which may be empty.


def _failed_tests(failed: FailedRun) -> list[str]:
    names = [quoted(test.id) for test in failed.failed_tests]
    return [f"{count(len(names), 'test')} failed: {listing(names, 2)}."] if names else []


def _unfinished_tests(failed: FailedRun) -> list[str]:
    names = [quoted(test.id) for test in failed.tests if not test.has_failed]
    return [f"Still running then: {listing(names, 2)}."] if names else []


def _known_error(failed: FailedRun) -> list[str]:
    errors = [failure.error for failure in failed.failures if failure.error.failure in _ERRORS]
    if not errors:
        return []
    first = errors[0]
    sentences = [f"Test {quoted(first.test)} ended on {_ERRORS[first.failure]}."]
    suspect = _test_before_late_error(failed, first)
    if suspect:
        sentences.append(
            f"Such an error can surface late: {quoted(suspect.id)} ran before it in that process."
        )
    return sentences


def _contested_device(failed: FailedRun) -> list[str]:
    """Names a device in exclusive mode, if a parallel test failed with more workers than devices."""
    if not any(test.overlapped for test in failed.failed_tests):
        return []
    workers = {test.worker for test in failed.report.tests if test.overlapped}
    if len(workers) <= len(failed.report.devices):
        return []
    for device in failed.report.devices:
        if device.inventory.get("compute_mode") == "Exclusive_Process":
            return [
                f"{failed.evidence.name(device.uuid)} is in the compute mode Exclusive_Process, which allows "
                "one process at a time, and tests ran side by side: run one worker on it, or use --pack."
            ]
    return []


def _fault_of_unknown_owner(failed: FailedRun) -> list[str]:
    unknown_uuids = {device.uuid for device in failed.report.devices if device.owner_is_unknown}
    hardware_faults = [fault for fault in failed.report.faults if fault.blame == "hardware"]
    for fault in hardware_faults:
        if fault.uuid in unknown_uuids and failed.covers(fault.time_ns):
            name = failed.evidence.name(fault.uuid)
            return [f"{name} had a hardware fault, but whether it is the job's is unknown."]
    return []


def _oom_kill(failed: FailedRun) -> list[str]:
    if not failed.oom_kills_ns:
        return []
    when = format_duration_ns(failed.oom_kills_ns[-1])
    return [f"At {when} the kernel killed a process for lack of memory, perhaps not this job's."]


def _test_before_late_error(failed: FailedRun, error: Failure) -> TestReport | None:
    """The previous test in the same process, which may have launched the faulty kernel.

    A kernel's error is raised only by the next call to the driver, which may be in a later test.
    """
    if error.failure not in ("device_assert", "illegal_access"):
        return None
    victim = next((test for test in failed.tests if test.id == error.test), None)
    if victim is None or victim.worker is None:
        return None
    in_same_process = (test for test in failed.report.tests if test.worker == victim.worker)
    earlier = [test for test in in_same_process if test.start_ns < victim.start_ns]
    return earlier[-1] if earlier else None
