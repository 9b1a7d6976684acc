"""Where each name and moment on the page leads. A link is an address that `address.js` reads."""

import re
from collections.abc import Iterator
from functools import cached_property
from urllib.parse import urlencode

from ci_gpu.model.units import NS_PER_MS, NS_PER_S, format_duration_ns
from ci_gpu.report.names import device_labels, listing, quoted
from ci_gpu.report.types import Finding, Report, Stretch

_LATE_START_NS = 2 * NS_PER_S
_HOST_CODES = ("host_near_oom", "cpu_throttled")


class Links:
    """For one report."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._places = {device.uuid: place for place, device in enumerate(report.devices)}
        self._by_label = {label: uuid for uuid, label in device_labels(report).items()}
        longest_first = sorted(self._by_label, key=len, reverse=True)
        self._label = re.compile(f"((?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})(?!\\d))")

    def to(self, uuid: str | None = None, when: Stretch | int | None = None, test: int | None = None) -> str:
        start_ns, end_ns = (when, when) if isinstance(when, int) else when or (None, None)
        at = None if start_ns is None or end_ns is None else f"{start_ns // NS_PER_MS}-{end_ns // NS_PER_MS}"
        fields = {"gpu": "host" if uuid == "host" else self._places.get(uuid or ""), "at": at, "test": test}
        return "#" + (
            urlencode({name: value for name, value in fields.items() if value is not None}) or "all"
        )

    def to_span(self, start_ns: int, end_ns: int, uuid: str | None = None) -> str:
        return self.to(uuid, Stretch(start_ns, end_ns))

    def to_name(self, name: str, uuid: str | None = None) -> str | None:
        """That of a test or a phase, as it stands between the quotes of a sentence."""
        if name in self._tests:
            return self.to(uuid, test=self._tests[name])
        phases = [phase for phase in self._report.phases if quoted(phase.name)[1:-1] == name]
        longest = max(phases, key=lambda phase: phase.duration_ns or 0, default=None)
        return self.to_span(longest.start_ns, longest.end_ns, uuid) if longest else None

    def parts(
        self, text: str, place: tuple[str | None, Stretch | int | None] = (None, None)
    ) -> Iterator[tuple[str, bool, str | None]]:
        """A sentence in pieces: each one's text, whether it is a name, and its link."""
        for number, piece in enumerate(text.split('"')):
            if number % 2:
                yield piece, True, self.to_name(piece, place[0])
                continue
            for words in self._label.split(piece):
                yield (
                    words,
                    False,
                    self.to(self._by_label[words], place[1]) if words in self._by_label else None,
                )

    @cached_property
    def _tests(self) -> dict[str, int]:
        """Of a test's attempts, the last that went wrong."""
        places: dict[str, int] = {}
        for place, test in enumerate(self._report.tests):
            name = quoted(test.id)[1:-1]
            if name not in places or test.has_failed or not test.finished:
                places[name] = place
        return places

    def of_finding(self, finding: Finding) -> tuple[str | None, Stretch | int | None]:
        """Its device and its time. One that is about the whole job has no time."""
        report = self._report
        code = finding.code.partition(",")[0]
        device = next((d for d in report.devices if finding.uuids[:1] == (d.uuid,)), None)
        uuid = "host" if code in _HOST_CODES else device.uuid if device else None
        host = report.host
        idle = report.idle_stretches
        if code in ("hardware_fault", "node_maintenance"):
            faults = [
                f
                for f in report.faults
                if f.uuid == uuid and (f.blame == "hardware" or code != "hardware_fault")
            ]
            return uuid, faults[0].time_ns if faults else None
        if code in ("near_oom", "preallocated", "fits_smaller") and device:
            return uuid, device.uncached.time_ns if device.uncached else device.memory_peak_time_ns
        if code == "low_coverage":
            gap = max(
                (g for g in report.gaps if g.covers(uuid or "")), key=lambda g: g.duration_ns, default=None
            )
            return uuid, gap and Stretch(gap.start_ns, gap.end_ns)
        if code == "mostly_idle":
            causes_ns = report.idle_causes_ns or {}
            longest = max(idle, key=lambda s: (causes_ns.get(s.cause, 0), s.duration_ns), default=None)
            return uuid, Stretch(
                longest.start_ns, longest.end_ns
            ) if longest else device and device.longest_idle
        if code == "memory_left_behind":
            named = [self._tests[name] for name in finding.message.split('"')[1:2] if name in self._tests]
            test = report.tests[named[0]] if named else None
            return uuid, Stretch(test.start_ns, test.end_ns) if test else report.duration_ns
        return uuid, {
            "stall": report.stall and Stretch(*report.stall[:2]),
            "dirty_start": 0,
            "host_near_oom": host and host.fullest and host.fullest.time_ns,
            "cpu_throttled": host and host.quota_bottleneck and host.quota_bottleneck.longest,
            "input_bound": host and host.loader_bottleneck and host.loader_bottleneck.longest,
        }.get(code)

    def of_verdict(self) -> tuple[str | None, Stretch | int | None, int | None]:
        """Its device, its time, and the place of its first test."""
        report = self._report
        verdict = self._report.verdict
        assert verdict
        place = self._tests.get(quoted(verdict.tests[0])[1:-1]) if verdict.tests else None
        test = None if place is None else report.tests[place]
        uuid = next(iter(verdict.uuids), None) or (test.uuid if test else None)
        faults = [fault.time_ns for fault in report.faults if fault.blame == "hardware"]
        when: Stretch | int = Stretch(test.start_ns, test.end_ns) if test else report.duration_ns
        if verdict.cause == "node_fault" and faults:
            when = faults[0]
        elif verdict.cause == "stall" and (stall := report.latest_stall):
            when = Stretch(*stall[:2])
        return uuid, when, place

    def late_start(self) -> tuple[str, Stretch] | None:
        """A sentence about a driver that did not answer at first, with the tests that ran meanwhile."""
        end_ns = _LATE_START_NS
        reasons: dict[str, None] = {}
        for gap in sorted(self._report.gaps):
            if not gap.uuids and gap.start_ns <= end_ns and gap.reason not in ("paused", "suspended"):
                end_ns = max(end_ns, gap.end_ns)
                reasons[gap.reason] = None
        if end_ns <= _LATE_START_NS:
            return None
        ran = [quoted(test.id) for test in self._report.tests if test.start_ns < end_ns]
        whole = end_ns + _LATE_START_NS >= self._report.duration_ns
        how_long = f"{'in all' if whole else 'for the first'} {format_duration_ns(end_ns)}"
        sentence = f"No sample came {how_long} ({', '.join(reasons)}):"
        sentence += " the driver hung or was slow to open, or the job's container was not there."
        return sentence + (f" Running meanwhile: {listing(ran[::-1])}." if ran else ""), Stretch(0, end_ns)
