"""Tells the error that came first from its victims: ranks that waited, and launchers that report it."""

import signal
from collections.abc import Sequence

from ci_gpu.analysis.evidence import Evidence, usable_bytes
from ci_gpu.analysis.observations import FailureReport
from ci_gpu.inprocess.symptoms import SYMPTOMS
from ci_gpu.model.meters import known
from ci_gpu.model.records import Failure
from ci_gpu.settings.thresholds import MOST_USUAL_OUTSIDE_BYTES

# These kinds have no cause of their own.
_UNEXPLAINED = ("unrecognized", "cublas_allocation", "ecc_error", "kernel_resources")


def first_cause(evidence: Evidence, failures: Sequence[FailureReport]) -> FailureReport | None:
    """The error that best explains the job's failure, among errors in the order of their times.

    That is the first error with a known cause. Failing that, it is the error that the first victim followed.
    """
    for failure in failures:
        has_known_cause = failure.error.failure not in (*SYMPTOMS, *_UNEXPLAINED)
        if has_known_cause or lacks_memory(evidence, failure):
            return failure
    symptoms = [failure for failure in failures if failure.error.failure in SYMPTOMS]
    unexplained = [failure for failure in failures if failure.error.failure in _UNEXPLAINED]
    if not symptoms:
        return next(iter(unexplained), None)
    symptom = min(symptoms, key=lambda failure: _distance_from_cause(failure.error))
    origins = [failure for failure in unexplained if _may_lead_to(failure.error, symptom.error)]
    return origins[0] if origins else symptom


def _distance_from_cause(error: Failure) -> int:
    """Orders symptoms. A rank that crashes makes the others time out, and a timeout makes NCCL abort."""
    if error.failure == "signal" and error.signal != signal.SIGABRT:
        return -1
    return ("collective_timeout", "signal", "killed", "peer_lost", "child_failed").index(error.failure)


def _may_lead_to(error: Failure, symptom: Failure) -> bool:
    """Whether an error can have left another process waiting. An earlier test's failure cannot."""
    if error.time_ns > symptom.time_ns:
        return False
    if error.test == symptom.test:
        return True
    if error.rank is not None:
        return error.rank != symptom.rank
    return error.seen_in == "exit" and not error.test


def lacks_memory(evidence: Evidence, failure: FailureReport) -> bool:
    """Whether the error was caused by a lack of device memory."""
    if failure.error.failure != "cublas_allocation":
        return failure.error.failure == "out_of_memory"
    # cuBLAS also gives this error after a faulty kernel. It allocates little, so the error means a lack of
    # memory only if the device may have been nearly full.
    counters = failure.error.counters
    total_bytes = device_bytes(evidence, failure)
    if counters is None or failure.used_bytes is None:
        return True
    if not total_bytes:
        return True
    used_bytes = max(known([failure.used_bytes, counters.most_reserved_bytes, counters.end_reserved_bytes]))
    return total_bytes - used_bytes <= MOST_USUAL_OUTSIDE_BYTES


def device_bytes(evidence: Evidence, failure: FailureReport) -> int | None:
    """The size of the failure's device, from the error or else from the readings."""
    if failure.error.total_bytes:
        return failure.error.total_bytes
    for device in evidence.report.devices:
        if device.uuid == failure.uuid:
            return usable_bytes(device)
    return None
