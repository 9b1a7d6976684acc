"""How a report names the devices and the causes of idle time."""

from collections.abc import Mapping

from ci_gpu.model.phrasing import listing
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.types import IdlePeriod

# The word "unknown" is kept for what was not measured. Idle time without a clear cause was measured.
CAUSE_NAMES = {
    "cpu": "CPU",
    "disk": "disk",
    "network": "network",
    "waiting": "waiting",
    "unknown": "no clear cause",
}
_MOST_NAMED_DEVICES = 3


def idle_devices(period: IdlePeriod, labels: Mapping[str, str]) -> str:
    """Says which devices were idle, as "all GPUs", "GPU 3" or "all but GPU 0". `labels` has every device."""
    idle_uuids = set(period.uuids)
    idle = [label for uuid, label in labels.items() if uuid in idle_uuids]
    others = [label for uuid, label in labels.items() if uuid not in idle_uuids]
    if len(idle) > 1 and not others:
        return "all GPUs"
    if len(idle) > _MOST_NAMED_DEVICES >= len(others):
        return f"all but {listing(others)}"
    return listing(idle, _MOST_NAMED_DEVICES)


def other_devices(period: IdlePeriod, labels: Mapping[str, str]) -> str:
    """Says what the other devices did meanwhile. It is empty if there is nothing to say."""
    if period.unknown_uuids:
        unread = [labels[uuid] for uuid in period.unknown_uuids]
        return f"{listing(unread, _MOST_NAMED_DEVICES)} could not be read"
    if not period.others_busy_ns:
        return ""
    busy = format_duration_ns(period.others_busy_ns)
    if busy == format_duration_ns(period.duration_ns):
        return "other GPUs worked"
    return f"other GPUs worked for {busy}"
