"""Says which error was seen, where nothing shows that the error made the job fail."""

from operator import attrgetter

from ci_gpu.analysis.verdict.failed_run import FailedRun, subject_of
from ci_gpu.analysis.verdict.lasting_errors import sort_exits
from ci_gpu.model.records import Failure
from ci_gpu.model.units import format_duration_ns

# These avoid the words of the errors themselves, because a job's log may hold an earlier verdict.
_NAMES = {
    "out_of_memory": "a lack of GPU memory",
    "cublas_allocation": "a failed cuBLAS allocation",
    "host_out_of_memory": "a lack of RAM",
    "illegal_access": "a kernel's illegal access",
    "device_assert": "a kernel's assertion",
    "ecc_error": "an ECC error",
    "kernel_resources": "a kernel that is too large for the GPU",
    "gpu_hang": "a GPU that hung",
    "driver_too_old": "a driver that is too old",
    "no_kernel_image": "a build without kernels for the GPU",
    "no_device": "a missing GPU",
    "device_busy": "a busy GPU",
    "cuda_before_fork": "a use of CUDA after a fork",
    "port_in_use": "a port that was taken",
    "shared_memory_full": "a full /dev/shm",
    "disk_full": "a full disk",
    "download": "a failed download",
    "collective_timeout": "a collective's timeout",
    "signal": "a crash",
}


def unlinked_errors(failed: FailedRun) -> list[str]:
    """A sentence, if any, about the last known error that is not blamed, or else the last exception."""
    lasting_kinds = {failure.error.failure for failure in failed.failures}
    errors = [error for error in _outside_passed_tests(failed) if error.failure not in lasting_kinds]
    named = [error for error in errors if error.failure in _NAMES]
    exits = [error for error in errors if error.seen_in == "exit"]
    if not named and (failed.failures or failed.failed_tests or not exits):
        return []
    # An error that was seen in its process says more than its copy in a log.
    error = ([each for each in named if each.seen_in == "exit"] or named or exits)[-1]
    name = _NAMES.get(error.failure, "an exception")
    if error.seen_in == "log":
        return [f"A log mentions {name}, but the program may have got over it."]
    what = "crashed" if error.failure == "signal" else f"ended on {name}"
    seen = f"{subject_of(error)} {what} at {format_duration_ns(error.time_ns)}"
    if error.test:
        return [f"{seen}, but nothing shows that this failed the test."]
    return [f"{seen}, but the job may have gone past it."]


def _outside_passed_tests(failed: FailedRun) -> list[Failure]:
    """The errors of processes and logs, each with its test. Those of tests that passed are left out."""
    errors = [failure.error for failure in failed.all_failures]
    exits = [failure for failure in failed.all_failures if failure.error.seen_in == "exit"]
    in_tests, outside_tests = sort_exits(failed.evidence, exits, failed.tests)
    found = sorted((failure.error for failure in (*in_tests, *outside_tests)), key=attrgetter("time_ns"))
    if failed.failures:  # Processes often crash while they shut down after a failure.
        failed_ns = failed.failures[0].error.time_ns
        found = [error for error in found if error.child_pid is None or error.time_ns < failed_ns]
    seen_kinds = {error.failure for error in errors if error.seen_in != "log"}
    return found + [error for error in errors if error.seen_in == "log" and error.failure not in seen_kinds]
