"""The sections on the devices: their charts, and their figures."""

from ci_gpu.model.meters import MetricStats
from ci_gpu.model.metrics import GAUGES, Metric
from ci_gpu.model.phrasing import quoted, shorten, word
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.blocks import Block, Bullets, Cell, Room, Section, Subject, Table, Text, Timelines
from ci_gpu.report.names import device_labels
from ci_gpu.report.sections.amounts import amount, percent, shown_of, size
from ci_gpu.report.types import DeviceReport, Report

STATUSES = {
    "unsupported_mig": "MIG is on and the job's slice is not known",
    "mig_memory_only": "this MIG slice gives memory only",
    "unavailable_mig_memory": "the MIG slice's memory could not be read",
    "lost": "the device was lost",
    "denied": "the driver denied access",
    "error": "the driver gave errors",
}
TIME_TITLES = ("Busy", "Idle", "Unknown")
MOST_DEVICES = 256
MOST_NAME_CHARACTERS = 60  # for a device's name or UUID
_MOST_LARGE_CHARTS = 2
_MOST_SENSORS = 16
_MOST_STATUSES = 8
_JOULES_PER_WH = 3600


def timelines_section(report: Report, room: Room) -> Section | None:
    """The devices' charts, and what kept any device from being read."""
    if not report.devices:
        return None
    labels = device_labels(report)
    is_small = room.is_tight or len(report.devices) > _MOST_LARGE_CHARTS
    blocks: list[Block] = [Timelines(report, is_small)]
    for device in report.devices[:MOST_DEVICES]:
        if phrases := statuses(device)[:_MOST_STATUSES]:
            sentence = f"{labels[device.uuid]}: {'; '.join(phrases)}."
            blocks.append(Text(sentence, Subject([device.uuid]), "warning"))
    return Section("", blocks)


def figures_section(report: Report, _room: Room) -> Section | None:
    """A table of the devices' figures, and each device's identity and sensors."""
    if not report.devices:
        return None
    labels = device_labels(report)
    shown = report.devices[:MOST_DEVICES]
    rows: list[list[Cell]] = [
        [labels[device.uuid], mean_utilization(device), peak_memory(device), *times(device)]
        for device in shown
    ]
    headers = ("Device", "Mean utilization", "Peak memory", *TIME_TITLES)
    table = Table(headers, rows, [Subject([device.uuid]) for device in shown])
    details = Bullets([Text(f"{labels[device.uuid]}: {_details(device)}") for device in shown])
    blocks: list[Block] = [table, details]
    if report.narrowed_by is None:
        blocks.append(
            Text("No GPUs were assigned to this job, so all of the host's were sampled.", tone="aside")
        )
    return Section("Devices" + shown_of(len(shown), len(report.devices)), blocks, "detail")


def mean_utilization(device: DeviceReport) -> str:
    """The device's mean utilization, as "62%"."""
    return percent(device.utilization.mean if device.utilization else None)


def peak_memory(device: DeviceReport) -> str:
    """The device's peak memory, as "70.0 GiB of 80.0 GiB (88%)" if its total is known."""
    peak_bytes = device.memory_peak_bytes
    total_bytes = device.memory_total_bytes
    if peak_bytes is None or not total_bytes:
        return size(peak_bytes)
    return f"{size(peak_bytes)} of {size(total_bytes)} ({percent(100 * peak_bytes / total_bytes)})"


def times(device: DeviceReport) -> tuple[str, str, str]:
    """The device's busy, idle and unknown times. Without any utilization, busy and idle are "unknown"."""
    busy_ns = device.busy_ns if device.utilization else None
    idle_ns = device.idle_ns if device.utilization else None
    return format_duration_ns(busy_ns), format_duration_ns(idle_ns), format_duration_ns(device.unknown_ns)


def sensors(device: DeviceReport) -> list[str]:
    """A phrase for each sensor that was read, as "max 64 °C", and for each reason for throttling."""
    phrases = [_gauge(GAUGES[name], stats) for name, stats in device.gauges.items() if stats]
    if device.energy_j is not None:
        phrases.append(_energy(device.energy_j))
    for reason, time_ns in device.throttled_ns_by_reason.items():
        phrases.append(f"throttled {format_duration_ns(time_ns)} ({word(reason)})")
    return phrases


def statuses(device: DeviceReport) -> list[str]:
    """A phrase for each status that prevented the device's metrics from being read."""
    return [STATUSES.get(status, word(status)) for status in device.statuses]


def _details(device: DeviceReport) -> str:
    names = [quoted(shorten(name, MOST_NAME_CHARACTERS)) for name in (device.name, device.uuid)]
    return ", ".join([*names, *sensors(device)[:_MOST_SENSORS]])


def _energy(energy_j: float) -> str:
    if energy_j >= _JOULES_PER_WH:
        return f"{energy_j / _JOULES_PER_WH:,.1f} Wh"
    return f"{energy_j:.0f} J"


def _gauge(metric: Metric, stats: MetricStats) -> str:
    label = "" if _is_named_by_its_unit(metric) else f"{metric.label} "
    if metric.downsample == "max":
        return f"max {label}{amount(stats.max, metric.unit)}"
    return f"mean {label}{amount(stats.mean, metric.unit)}"


def _is_named_by_its_unit(metric: Metric) -> bool:
    """Whether the unit alone identifies the gauge, as "W" does.

    If several gauges share a unit, only the first in GAUGES is shown without a label.
    """
    if metric.unit in ("%", "B/s"):
        return False
    return metric is next(gauge for gauge in GAUGES.values() if gauge.unit == metric.unit)
