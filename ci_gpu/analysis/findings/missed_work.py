"""Findings about work that did not run on the job's devices, which then only look unneeded."""

from ci_gpu.analysis.coverage import is_known, ran_whole
from ci_gpu.analysis.findings.evidence import Evidence, Found, shows_use, uuids_of
from ci_gpu.analysis.names import count, listing, quoted, word
from ci_gpu.analysis.report import DeviceReport, OutsideDevice, Report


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
    """Tests were skipped, and the job never touched its devices."""
    report = evidence.report
    if _has_skipped_its_gpu_work(report):
        uuids = uuids_of(report.devices)
        yield (
            f"The job skipped {count(report.skipped_tests, 'test')} and never touched "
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
    return all(map(_is_untouched, report.devices)) and ran_whole(report)


def _is_untouched(device: DeviceReport) -> bool:
    if device.is_used_by_job or not is_known(device, "utilization") or not is_known(device, "memory"):
        return False
    if device.foreign_processes and device.has_only_known_owners and is_known(device, "owners"):
        return True  # whatever it shows is the neighbour's
    return not shows_use(device)


def _describe(device: OutsideDevice) -> str:
    name = word(device.uuid, 40) if device.index is None else f"GPU {device.index}"
    return f"{name} in {quoted(device.process)}" if device.process else name
