"""Findings about work that did not run on the job's devices, which makes the devices look unneeded."""

from collections.abc import Iterator, Sequence

from ci_gpu.analysis.evidence import Evidence, Statement, shows_use, uuids_of, was_read_enough
from ci_gpu.analysis.figures import exceeds
from ci_gpu.model.meters import known
from ci_gpu.model.phrasing import count, listing, quoted, word
from ci_gpu.report.coverage import is_known, ran_whole
from ci_gpu.report.types import DeviceReport, OutsideDevice, TestReport
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES, MOST_CONTEXT_BYTES, idle_use_bytes


def outside_mask(evidence: Evidence) -> Iterator[Statement]:
    """The job used a device that its mask does not give it."""
    report = evidence.report
    if not report.devices_outside_mask:
        return
    uses = listing([_describe(device) for device in report.devices_outside_mask])
    message = (
        f"The job worked outside its mask, on {uses}. That work was not sampled, and may disturb "
        f"another job: pass {report.narrowed_by or 'the mask'} on unchanged to all that the job starts "
        "(in tox, with pass_env)."
    )
    yield Statement(message, uuids_of(evidence.devices))


def gpu_tests_skipped(evidence: Evidence) -> Iterator[Statement]:
    """Tests were skipped, and the job did no more with its devices than open them."""
    if not _has_skipped_its_gpu_work(evidence):
        return
    uuids = uuids_of(evidence.report.devices)
    use = "only opened" if _touched_devices(evidence) else "never touched"
    skipped = [test for test in evidence.report.tests if test.outcome == "skipped"]
    flag = "unittest's -v" if any(test.runner == "unittest" for test in skipped) else "'pytest -rs'"
    message = (
        f"The job skipped {count(evidence.observed.skipped_tests, 'test')} and {use} "
        f"{evidence.name(*uuids)}, so its GPU code may not have been tested: see why with {flag}, "
        "and check that the framework finds the device."
    )
    yield Statement(message, uuids, tests=[test.id for test in skipped])


def has_missed_work(evidence: Evidence) -> bool:
    """Whether either finding in this module applies, in which case advice to downsize would be wrong."""
    if evidence.report.devices_outside_mask:
        return True
    return _has_skipped_its_gpu_work(evidence)


def _has_skipped_its_gpu_work(evidence: Evidence) -> bool:
    report = evidence.report
    if not evidence.observed.skipped_tests:
        return False
    if not report.devices:
        return False
    if report.devices_outside_mask:
        return False  # the work ran on the devices outside the mask
    touched = _touched_devices(evidence)
    if touched and not _has_only_contexts(evidence, touched):
        return False
    return ran_whole(report)


def _touched_devices(evidence: Evidence) -> list[DeviceReport]:
    """The devices that the job has touched, or may have."""
    return [device for device in evidence.report.devices if not _is_untouched(evidence, device)]


def _is_untouched(evidence: Evidence, device: DeviceReport) -> bool:
    observed = evidence.observed_on(device)
    if observed.is_used_by_job or not was_read_enough(device):
        return False
    are_all_owners_known = observed.has_only_known_owners and is_known(device, "owners")
    if are_all_owners_known and device.foreign_processes:
        return True  # any use of the device is the neighbour's
    return not shows_use(device)


def _has_only_contexts(evidence: Evidence, devices: Sequence[DeviceReport]) -> bool:
    """Whether the job only opened the devices, as a `skipif` that queries free memory does.

    A small test uses no more memory than a context, so only counters can distinguish the two.
    """
    tests = evidence.report.tests
    if evidence.observed.unmeasured_tests or not all(map(_allocated_nothing, tests)):
        return False
    process_count = max(1, len(set(known(test.worker for test in tests))))
    return all(_idled_within(device, process_count * MOST_CONTEXT_BYTES) for device in devices)


def _allocated_nothing(test: TestReport) -> bool:
    if test.outcome == "skipped":
        return True
    if test.memory_own_bytes != 0 or test.memory_kept_bytes:
        return False
    if test.memory_need_bytes and test.memory_need_basis != "sampled":
        return False  # it used what a shared fixture had allocated
    # A library without counters may have allocated memory and freed it, so check the readings too.
    level_bytes = max(known([test.memory_start_bytes, test.memory_end_bytes]), default=0)
    return not exceeds(test.memory_peak_bytes, level_bytes + MEMORY_NOISE_BYTES)


def _idled_within(device: DeviceReport, most_bytes: int) -> bool:
    """Whether the device is known to have done no work, and to have grown by at most `most_bytes`."""
    if not was_read_enough(device) or device.utilization_peak:
        return False
    before_bytes = device.before_job.used_bytes if device.before_job else idle_use_bytes(device)
    return not exceeds(device.memory_peak_bytes, before_bytes + most_bytes)


def _describe(device: OutsideDevice) -> str:
    name = word(device.uuid, 40) if device.index is None else f"GPU {device.index}"
    return f"{name} in {quoted(device.process)}" if device.process else name
