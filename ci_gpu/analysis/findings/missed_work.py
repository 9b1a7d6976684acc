"""Findings about work that did not run on the job's devices, which then only look unneeded."""

from ci_gpu.analysis.findings.evidence import Evidence, Found, shows_use, uuids_of
from ci_gpu.report.coverage import is_known, ran_whole
from ci_gpu.report.names import count, listing, quoted, word
from ci_gpu.report.types import DeviceReport, OutsideDevice, Report, TestReport
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES, MOST_CONTEXT_BYTES, idle_use_bytes


def outside_mask(evidence: Evidence) -> Found:
    """The job used a device that its mask does not give it."""
    report = evidence.report
    if report.devices_outside_mask:
        uses = listing([_describe(device) for device in report.devices_outside_mask])
        yield (
            f"The job worked outside its mask, on {uses}. That work was not sampled, and may disturb "
            f"another job: pass {report.narrowed_by or 'the mask'} on unchanged to all that the job starts "
            "(in tox, with pass_env).",
            uuids_of(evidence.devices),
        )


def gpu_tests_skipped(evidence: Evidence) -> Found:
    """Tests were skipped, and the job did no more with its devices than open them."""
    report = evidence.report
    if _has_skipped_its_gpu_work(report):
        uuids = uuids_of(report.devices)
        use = "never touched" if all(map(_is_untouched, report.devices)) else "only opened"
        yield (
            f"The job skipped {count(report.skipped_tests, 'test')} and {use} "
            f"{evidence.name(*uuids)}, so its GPU code may not have been tested: see why with 'pytest -rs', "
            "and check that the framework finds the device.",
            uuids,
        )


def has_missed_work(report: Report) -> bool:
    """Whether one of these findings holds. Advice to drop or shrink a device would be wrong then."""
    return bool(report.devices_outside_mask) or _has_skipped_its_gpu_work(report)


def _has_skipped_its_gpu_work(report: Report) -> bool:
    if not report.skipped_tests or not report.devices or report.devices_outside_mask:
        return False
    touched = [device for device in report.devices if not _is_untouched(device)]
    if touched and not _has_only_contexts(report, touched):
        return False
    return ran_whole(report)


def _has_only_contexts(report: Report, devices: list[DeviceReport]) -> bool:
    """Whether the job only opened the devices, as a `skipif` does that asks for their free memory.

    A small test takes no more than a context does, so it takes counters to tell the two apart.
    """
    if report.unmeasured_tests or not all(map(_allocated_nothing, report.tests)):
        return False
    process_count = len({test.worker for test in report.tests} - {None}) or 1
    return all(_idled_within(device, process_count * MOST_CONTEXT_BYTES) for device in devices)


def _allocated_nothing(test: TestReport) -> bool:
    if test.outcome == "skipped":
        return True
    if test.memory_own_bytes != 0 or test.memory_kept_bytes:
        return False
    if test.memory_need_bytes and test.memory_need_basis != "sampled":
        return False  # it used what a shared fixture had allocated
    # Another library than the one with the counters may have taken some, and given it back.
    level_bytes = max(test.memory_start_bytes or 0, test.memory_end_bytes or 0)
    return (test.memory_peak_bytes or 0) <= level_bytes + MEMORY_NOISE_BYTES


def _idled_within(device: DeviceReport, most_bytes: int) -> bool:
    """Whether it is known to have done no work, and to have given the job no more than that."""
    if not is_known(device, "utilization") or not is_known(device, "memory") or device.utilization_peak:
        return False
    before_bytes = device.before_job.used_bytes if device.before_job else idle_use_bytes(device)
    return (device.memory_peak_bytes or 0) <= before_bytes + most_bytes


def _is_untouched(device: DeviceReport) -> bool:
    if device.is_used_by_job or not is_known(device, "utilization") or not is_known(device, "memory"):
        return False
    if device.foreign_processes and device.has_only_known_owners and is_known(device, "owners"):
        return True  # whatever it shows is the neighbour's
    return not shows_use(device)


def _describe(device: OutsideDevice) -> str:
    name = word(device.uuid, 40) if device.index is None else f"GPU {device.index}"
    return f"{name} in {quoted(device.process)}" if device.process else name
