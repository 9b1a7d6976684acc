"""The cause `other`: no cause is certain, so the verdict says how the job ended and gives any hints."""

from ci_gpu.analysis.evidence import usable_bytes
from ci_gpu.analysis.verdict.failed_run import FailedRun, distinct, ranks_of, subject_of, time_of
from ci_gpu.analysis.verdict.unlinked_errors import unlinked_errors
from ci_gpu.inprocess.symptoms import SYMPTOMS
from ci_gpu.model.phrasing import count, listing, quoted
from ci_gpu.model.units import NS_PER_S, format_duration_ns, format_size
from ci_gpu.report.types import DeviceReport, Stretch, Verdict

# What a test or process ended on, for the first causes that have no verdict of their own.
_ERRORS = {
    "cublas_allocation": "a failed cuBLAS allocation though memory was free, as after a bad index",
    "killed": "a subprocess that was killed",
    "ecc_error": "an uncorrectable ECC error, of which the driver told the sampler nothing",
    "kernel_resources": "a kernel that asks for more resources than this model of GPU has",
    "collective_timeout": "a collective that timed out",
    "peer_lost": "a lost connection to another rank",
}
_FULL_SHARE = 0.95
_FULL_WITHIN_NS = 10 * NS_PER_S  # how long a program may take to end after it has freed its memory


def verdict(failed: FailedRun) -> Verdict:
    """Describes a failure that no other cause explains."""
    full_devices = _full_devices(failed)
    hints_from_errors = [*_first_error(failed), *unlinked_errors(failed), *_contested_device(failed)]
    hints_from_node = [*_fullness(failed, full_devices), *_fault_of_unknown_owner(failed), *_oom_kill(failed)]
    sentences = [
        _how_it_ended(failed),
        *_failed_tests(failed),
        *hints_from_errors,
        *_unfinished_tests(failed),
        *hints_from_node,
    ]
    if not hints_from_errors and not hints_from_node:
        sentences.append("Nothing that was measured explains it.")
    sentences += _what_to_turn_on(failed)
    verdict = Verdict(
        "other",
        retry=False,
        message=" ".join(sentences),
        tests=distinct(test.id for test in failed.tests),
        uuids=tuple(device.uuid for device in full_devices),
    )
    return _with_origin(failed, verdict)


def _with_origin(failed: FailedRun, verdict: Verdict) -> Verdict:
    """Adds the kind, the ranks and the time of the first error, or else of the first failed test."""
    if failed.first_cause:
        error = failed.first_cause.error
        kind = error.failure if error.failure in _ERRORS else None
        # A rank that only waited for another is not to blame.
        ranks = None if error.failure in ("collective_timeout", "peer_lost") else ranks_of([error])
        return verdict._replace(kind=kind, ranks=ranks, when=time_of(error))
    if failed.failed_tests:
        test = failed.failed_tests[0]
        return verdict._replace(ranks=ranks_of([test]), when=Stretch(test.start_ns, test.end_ns))
    return verdict


def _full_devices(failed: FailedRun) -> list[DeviceReport]:
    """The devices that were full just before the job failed, if no error was seen that says more."""
    if failed.failures or failed.failed_tests or failed.run.was_cancelled or failed.run.end_reason is None:
        return []
    full_devices = []
    for device in failed.evidence.devices:
        size_bytes = usable_bytes(device)
        if not size_bytes or not device.memory_peak_bytes:
            continue
        left_peak_ns = failed.evidence.observed_on(device).left_peak_ns
        until_ns = failed.report.duration_ns if left_peak_ns is None else left_peak_ns
        is_recent = abs(failed.end_ns - until_ns) <= _FULL_WITHIN_NS + failed.run.interval_ns
        if is_recent and device.memory_peak_bytes >= size_bytes * _FULL_SHARE:
            full_devices.append(device)
    return full_devices


def _how_it_ended(failed: FailedRun) -> str:
    run = failed.run
    if run.end_reason is None and not run.exit_status:
        return "The sampler was killed, so how the job ended is unknown."
    if not run.has_failed and not run.was_cancelled:
        command = f"The command of phase {quoted(run.failed_phase)} failed. " if run.failed_phase else ""
        return f"{command}The job's own exit status is unknown."
    outcome = "was cancelled" if run.was_cancelled else "failed"
    status = f" with exit status {run.exit_status}" if run.exit_status else ""
    return f"The job {outcome}{status}."


# Each of the following functions returns a list of sentences, which may be empty.


def _failed_tests(failed: FailedRun) -> list[str]:
    names = list(map(quoted, distinct(test.id for test in failed.failed_tests)))
    return [f"{count(len(names), 'test')} failed: {listing(names, 2)}."] if names else []


def _unfinished_tests(failed: FailedRun) -> list[str]:
    names = list(map(quoted, distinct(test.id for test in failed.tests if not test.has_failed)))
    return [f"Still running then: {listing(names, 2)}."] if names else []


def _first_error(failed: FailedRun) -> list[str]:
    if failed.first_cause is None:
        return []
    errors = [failure.error for failure in failed.failures]
    error = failed.first_cause.error
    if error.failure == "unrecognized":
        if error.seen_in == "exit":
            how = "failed first, with" if len(errors) > 1 else "ended on"
            return [f"{subject_of(error)} {how} an exception that ci-gpu does not know: read its traceback."]
        if error.rank is not None and any(other.failure in SYMPTOMS for other in errors):
            return [f"{subject_of(error)} failed first, and other ranks followed."]
        # An earlier test's plain failure must not hide a hint.
        error = next((other for other in errors if other.failure in _ERRORS), error)
    if error.failure == "killed" and error.rank is not None and error.seen_in != "test":
        return [f"{subject_of(error)} was killed."]
    return [f"{subject_of(error)} ended on {_ERRORS[error.failure]}."] if error.failure in _ERRORS else []


def _fullness(failed: FailedRun, devices: list[DeviceReport]) -> list[str]:
    if not devices or not devices[0].memory_peak_bytes:
        return []
    name = failed.evidence.name(devices[0].uuid)
    likewise = failed.evidence.likewise([device.uuid for device in devices])
    used = format_size(devices[0].memory_peak_bytes)
    return [f"{name} was full when it failed, with {used} in use{likewise}."]


def _what_to_turn_on(failed: FailedRun) -> list[str]:
    """Says how to let ci-gpu see the error, if it could see none."""
    if failed.run.was_cancelled or failed.run.end_reason is None or failed.failures:
        return []
    if any(test.finished for test in failed.failed_tests):
        return []
    options = []
    if not failed.evidence.observed.python_processes and not failed.report.tests:
        options.append("turn on --python-hook for Python")
    if not any(failure.error.seen_in == "log" for failure in failed.all_failures):
        options.append("name the job's log with --logs")
    return [f"To let ci-gpu see the error, {', or '.join(options)}."] if options else []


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
