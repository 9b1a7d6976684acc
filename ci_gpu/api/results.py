"""`ci_gpu.load` and `Recording`: the figures of a recording, for a Python program."""

import io
import json
import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from ci_gpu.analysis.build_report import build_report
from ci_gpu.api.values import DeviceUsage, Error, Phase, Stats
from ci_gpu.api.warnings import warn
from ci_gpu.model.errors import UserError
from ci_gpu.model.meters import MetricStats
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.reader import WHY_UNREADABLE, Segment, open_recording
from ci_gpu.report.formats import json_report
from ci_gpu.report.types import DeviceReport, PhaseReport, Report
from ci_gpu.settings.given import resolve_settings


class Recording:
    """The measurements in a recording. Use `load` or `record` to get an instance."""

    def __init__(self, path: str | None, report: Report) -> None:
        self.path = path
        self._report = report

    @property
    def duration_s(self) -> float:
        """How long the recording lasted, in seconds."""
        return self._latest().duration_ns / NS_PER_S

    @property
    def simulated(self) -> bool:
        """Whether the devices are simulated."""
        return self._latest().simulated

    @property
    def devices(self) -> list[DeviceUsage]:
        """The usage statistics of each device."""
        return list(map(_usage, self._latest().devices))

    @property
    def phases(self) -> list[Phase]:
        """The named parts of the recording, in order."""
        return list(map(_phase, self._latest().phases))

    def report(self) -> dict[str, Any]:
        """Returns the document that `ci-gpu report --format json` prints, with tests and findings."""
        text = io.StringIO()
        json_report.write(self._latest(), text)
        document: dict[str, Any] = json.loads(text.getvalue())
        return document

    def _latest(self) -> Report:
        return self._report


def load(path: str | os.PathLike[str]) -> Recording:
    """Reads the recording in a directory. The sampler may have finished, been killed or still be running."""
    directory = os.fspath(path)
    try:
        report = read_report(open_recording(directory))
    except UserError as error:
        raise Error(str(error)) from None
    if not report.runs:
        raise Error(f"no record in {directory} can be read: {WHY_UNREADABLE}")
    return Recording(directory, report)


def read_report(segments: Sequence[Segment]) -> Report:
    """Builds a report from the segments, using the settings in `os.environ` but ignoring any baseline."""
    settings = resolve_settings(os.environ, {}, ("findings",), warn)
    return build_report(segments, settings._replace(baseline=None), timelines=False)


def _usage(device: DeviceReport) -> DeviceUsage:
    values: dict[str, Any] = device._asdict() | dict(device.gauges)
    for name, value in values.items():
        if isinstance(value, MetricStats):
            values[name] = Stats(**value._asdict())
    return DeviceUsage(**{field.name: values[field.name] for field in fields(DeviceUsage)})


def _phase(phase: PhaseReport) -> Phase:
    assert phase.duration_ns is not None, "only a report from JSON can lack it"
    return Phase(
        name=phase.name,
        duration_s=phase.duration_ns / NS_PER_S,
        utilization_mean=phase.utilization_mean,
        memory_peak_bytes=phase.memory_peak_bytes,
    )
