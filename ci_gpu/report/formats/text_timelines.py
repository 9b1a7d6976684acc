"""Draws the devices' charts as lines of text, for the terminal and for a code block in Markdown."""

from collections.abc import Iterator

from ci_gpu.model.phrasing import shorten
from ci_gpu.report.blocks import Timelines
from ci_gpu.report.formats.sparkline import ASCII, UNICODE, Sparklines
from ci_gpu.report.formats.style import BOLD, CYAN, DIM, GREEN, Style
from ci_gpu.report.names import device_labels
from ci_gpu.report.sections import devices
from ci_gpu.report.sections.amounts import UNKNOWN, percent
from ci_gpu.report.types import DeviceReport, Report

_LARGE_WIDTH = 36
_SMALL_WIDTH = 16
_MOST_MODEL_CHARACTERS = 24


def timeline_lines(block: Timelines, style: Style) -> list[str]:
    """Draws each device's utilization and memory over the whole job, beside its main figures."""
    charts = _Charts(block.report, style, _SMALL_WIDTH if block.is_small else _LARGE_WIDTH)
    lines = list(charts.small() if block.is_small else charts.large())
    if charts.has_gap:
        lines.append(style.paint(f"  {charts.gap} is a time without a reading", DIM))
    return lines


class _Charts:
    """Draws one report's charts, and notes whether any of them has a gap."""

    def __init__(self, report: Report, style: Style, width: int) -> None:
        glyphs = UNICODE if style.unicode else ASCII
        self.gap = glyphs.gap
        self.has_gap = False
        self._sparklines = Sparklines(report, width, glyphs)
        self._devices = report.devices[: devices.MOST_DEVICES]
        self._labels = device_labels(report)
        self._paint = style.paint

    def large(self) -> Iterator[str]:
        """Four lines for each device."""
        for device in self._devices:
            name = shorten(device.name, devices.MOST_NAME_CHARACTERS)
            yield self._paint(f"{self._labels[device.uuid]}  {name}", BOLD)
            stats = device.utilization
            utilization = f"mean {percent(stats.mean)}, max {percent(stats.max)}" if stats else UNKNOWN
            yield self._row("util", f"{self._utilization(device)} {utilization}")
            memory = UNKNOWN if device.memory_peak_bytes is None else f"peak {devices.peak_memory(device)}"
            yield self._row("memory", f"{self._memory(device)} {memory}")
            busy, idle, unknown = devices.times(device)
            times = f"busy {busy}, idle {idle}"
            yield self._row("time", f"{times}, unknown {unknown}" if device.unknown_ns else times)

    def small(self) -> Iterator[str]:
        """A header, and one line for each device."""
        label_width = max(map(len, self._labels.values()))
        mean_width = max(len("Mean"), *(len(devices.mean_utilization(device)) for device in self._devices))
        utilization_header = f"{'Utilization':<{_SMALL_WIDTH}} {'Mean':>{mean_width}}"
        memory_header = f"{'Memory':<{_SMALL_WIDTH}} Peak"
        model, *other_models = {device.name for device in self._devices}
        if not other_models:
            memory_header += f" on {shorten(model, _MOST_MODEL_CHARACTERS)}"
        yield self._paint(f"{'':<{label_width}}  {utilization_header}  {memory_header}", DIM)
        for device in self._devices:
            label = self._paint(self._labels[device.uuid].ljust(label_width), BOLD)
            utilization = f"{self._utilization(device)} {devices.mean_utilization(device):>{mean_width}}"
            yield f"{label}  {utilization}  {self._memory(device)} {devices.peak_memory(device)}"

    def _row(self, title: str, text: str) -> str:
        return self._paint(f"  {title:<7}", DIM) + text

    def _utilization(self, device: DeviceReport) -> str:
        return self._painted(self._sparklines.utilization(device), GREEN)

    def _memory(self, device: DeviceReport) -> str:
        return self._painted(self._sparklines.memory(device), CYAN)

    def _painted(self, line: str, colour: str) -> str:
        """A sparkline in its colour, with its gaps dimmed."""
        self.has_gap |= self.gap in line
        known_parts = [self._paint(part, colour) if part else "" for part in line.split(self.gap)]
        return self._paint(self.gap, DIM).join(known_parts)
