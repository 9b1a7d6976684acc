"""How a report names devices and processes in its sentences."""

from collections import Counter

from ci_gpu.model.devices import Process
from ci_gpu.model.phrasing import quoted, word
from ci_gpu.model.units import format_size
from ci_gpu.report.types import Report


def device_labels(report: Report) -> dict[str, str]:
    """Returns a label for each device, such as `GPU 0`, by UUID.

    Labels include the host if there are several hosts, and the UUID if they would otherwise be ambiguous.
    """
    has_several_hosts = len({device.host for device in report.devices}) > 1
    labels = {}
    for device in report.devices:
        labels[device.uuid] = f"GPU {device.index}"
        if has_several_hosts:
            labels[device.uuid] += f" on {word(device.host or '', 40)}"
    uses = Counter(labels.values())
    for uuid, label in labels.items():
        if uses[label] > 1:
            labels[uuid] = f"{label} ({word(uuid, 16)})"
    return labels


def describe_process(process: Process) -> str:
    """A process with all that is known of it, as `"train" (pid 7, user "ci", 6.0 GiB)`."""
    name = f"pid {process.pid}"
    details = []
    if process.name:
        details.append(name)
        name = quoted(process.name)
    if process.user:
        details.append(f"user {quoted(process.user)}")
    if process.memory_bytes:
        details.append(format_size(process.memory_bytes))
    return f"{name} ({', '.join(details)})" if details else name
