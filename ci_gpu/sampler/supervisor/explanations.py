"""Builds the messages that tell the user why a probe produced no data."""

from ci_gpu.sampler.protocol import Opened
from ci_gpu.sampler.supervisor.probe_process import ProbeFailure

NO_DRIVER = "no accelerator driver or tool was found"


def explain_no_devices(vendor: str, opened: Opened) -> str:
    """Says why a probe has found no device for the job."""
    if opened.source:
        return f"{opened.narrowed_by or 'the mask'} leaves the job no {vendor} device"
    # Mention absent sources only if no source had a real error.
    errors = [attempt for attempt in opened.attempts if not attempt.absent]
    return "; ".join(f"{attempt.source}: {attempt.problem}" for attempt in errors or opened.attempts)


def explain_failure(vendor: str, failure: ProbeFailure) -> str:
    """Says which source has failed, and how."""
    return f"{failure.source or vendor}: {failure.problem}"


def explain_retry(failure: ProbeFailure) -> str:
    """Says what happens after a failure."""
    if failure.device_key:
        return f"device {failure.device_key} is set aside and tried again apart"
    return "trying again"
