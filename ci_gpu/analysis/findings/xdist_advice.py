"""Works out how many xdist workers fit on a device."""

from collections.abc import Sequence
from typing import NamedTuple

from ci_gpu.analysis.evidence import Evidence, shows_use, usable_bytes
from ci_gpu.analysis.findings.sizing import (
    has_unknown_share,
    hides_its_need,
    is_sampled,
    others_bytes,
    unmeasured_remark,
)
from ci_gpu.analysis.findings.workers import enough_for_one_bytes, workers_by_device
from ci_gpu.model.phrasing import count
from ci_gpu.model.units import format_size
from ci_gpu.report.coverage import is_known, ran_whole
from ci_gpu.report.types import DeviceReport, TestReport
from ci_gpu.settings.thresholds import HEADROOM_SHARE, MAX_XDIST_WORKERS, is_exclusive


class XdistAdvice(NamedTuple):
    """How many workers fit on a device, and a sentence that says so."""

    workers: int
    sentence: str


def advise_xdist(evidence: Evidence) -> XdistAdvice | None:
    """How many workers fit on the tightest device, if each holds as much as the fullest process did.

    Returns None unless that is known for every device that tests used.
    """
    report = evidence.report
    if report.is_packed:
        return None  # packed tests start from an emptied cache, and hold less than a plain worker would
    if report.devices_outside_mask or not ran_whole(report):
        return None
    for test in report.tests:
        if test.runner != "pytest":
            return None  # only pytest has xdist
        if has_unknown_share(test):
            return None  # such a test may be the heaviest
        if test.rank is not None:
            return None  # ranks must run their tests in step, which xdist would prevent
    used = list(filter(shows_use, report.devices))
    advices = []
    for uuid, workers in workers_by_device(report).items():
        device = _device_of(uuid, used)
        advice = _advice_for(evidence, device, enough_for_one_bytes(workers)) if device else None
        if advice is None:
            return None
        advices.append(advice)
    return min(advices, default=None)


def _device_of(uuid: str | None, used: Sequence[DeviceReport]) -> DeviceReport | None:
    if len(used) == 1:  # a test too short for any reading may not name its device
        return used[0]
    return next((device for device in used if device.uuid == uuid), None)


def _advice_for(evidence: Evidence, device: DeviceReport, held_bytes: int) -> XdistAdvice | None:
    """How many workers of `held_bytes` each fit on one device, or None if that is unknown."""
    if is_exclusive(device):
        sentence = "A device takes one process at a time, so it has room for 1 xdist worker (pytest -n 1)."
        return XdistAdvice(1, sentence)
    room_bytes = usable_bytes(device)
    if not room_bytes:
        return None
    if not is_known(device, "memory") or hides_its_need(evidence, device):
        return None
    taken_bytes = others_bytes(device)
    if taken_bytes and any(map(_is_read_from_whole_device, evidence.report.tests)):
        return None  # that test's figure may include other processes' memory
    fitting = int((room_bytes - taken_bytes) / (held_bytes * (1 + HEADROOM_SHARE)))
    workers = min(max(fitting, 1), MAX_XDIST_WORKERS)
    beside = f", beside the {format_size(taken_bytes)} that others held" if taken_bytes else ""
    sentence = (
        f"At {format_size(held_bytes)} each, cache included, a device has room for "
        f"{count(workers, 'xdist worker')} (pytest -n {workers}){beside}.{unmeasured_remark(evidence)}"
    )
    if any(map(is_sampled, evidence.report.tests)):
        sentence += " Some memory was only sampled, so a briefer peak may be higher."
    return XdistAdvice(workers, sentence)


def _is_read_from_whole_device(test: TestReport) -> bool:
    return test.memory_basis == "device" and test.memory_need_basis == "sampled"
