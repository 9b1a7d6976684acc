"""Builds the links for the names and times on the page. A link is a URL fragment for `address.js`."""

import re
from collections.abc import Iterator
from functools import cached_property
from urllib.parse import urlencode

from ci_gpu.model.units import NS_PER_MS
from ci_gpu.report.blocks import Subject
from ci_gpu.report.names import device_labels, quoted
from ci_gpu.report.types import Report, Stretch, TestReport, Verdict

_HOST = "host"  # used in place of a UUID to link to the host's chart
_NOTHING = "(?!)"  # a pattern that never matches

When = Stretch | int | None
"""A span of time, a moment, or None for the whole job."""


class Links:
    """Makes the links of one report's page."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._charts: dict[str | None, int | str] = {_HOST: _HOST}  # maps a UUID to its `gpu` link field
        self._charts.update({device.uuid: index for index, device in enumerate(report.devices)})
        self._uuids_by_label = {label: uuid for uuid, label in device_labels(report).items()}
        self._label_pattern = _pattern_of(list(self._uuids_by_label))

    def to(self, uuid: str | None = None, when: When = None, test: int | None = None) -> str:
        """Returns a link that shows a device's chart, a time and a test. `test` is an index in the report."""
        if isinstance(when, int):
            when = Stretch(when, when)
        at = f"{when.start_ns // NS_PER_MS}-{when.end_ns // NS_PER_MS}" if when else None
        fields = {"gpu": self._charts.get(uuid), "at": at, "test": test}
        given = {name: value for name, value in fields.items() if value is not None}
        return f"#{urlencode(given)}" if given else "#all"

    def to_span(self, start_ns: int, end_ns: int, uuid: str | None = None) -> str:
        """The link that shows a span of time."""
        return self.to(uuid, Stretch(start_ns, end_ns))

    def to_name(self, name: str, uuid: str | None = None) -> str | None:
        """Returns the link to a test or a phase, given its name as quoted in a sentence, or None."""
        if name in self._test_indexes:
            return self.to(uuid, test=self._test_indexes[name])
        phases = [phase for phase in self._report.phases if _as_quoted(phase.name) == name]
        if not phases:
            return None
        longest = max(phases, key=lambda phase: phase.end_ns - phase.start_ns)
        return self.to_span(longest.start_ns, longest.end_ns, uuid)

    def to_subject(self, subject: Subject) -> str:
        """The link that shows what a block is about: its first device, its time and its first test."""
        test = self._test_indexes.get(_as_quoted(subject.tests[0])) if subject.tests else None
        return self.to(_chart_of(subject), subject.when, test)

    def parts(self, text: str, subject: Subject | None = None) -> Iterator[tuple[str, bool, str | None]]:
        """Splits a sentence into parts, and yields (text, whether it is a name, link) for each part.

        `subject` is what the sentence is about.
        """
        uuid = _chart_of(subject) if subject else None
        when = subject.when if subject else None
        for number, piece in enumerate(text.split('"')):
            is_quoted = number % 2 == 1
            if is_quoted:
                yield piece, True, self.to_name(piece, uuid)
                continue
            for words in self._label_pattern.split(piece):
                labelled_uuid = self._uuids_by_label.get(words)
                link = None if labelled_uuid is None else self.to(labelled_uuid, when)
                yield words, False, link

    def of_verdict(self) -> tuple[str | None, When, int | None]:
        """The device and the time that the verdict is about, and the index of the verdict's first test."""
        verdict = self._report.verdict
        assert verdict
        index = self._test_indexes.get(_as_quoted(verdict.tests[0])) if verdict.tests else None
        test = None if index is None else self._report.tests[index]
        uuid = test.uuid if test else None
        if verdict.uuids:
            uuid = verdict.uuids[0]
        return uuid, self._time_of_failure(verdict, test), index

    def _time_of_failure(self, verdict: Verdict, test: TestReport | None) -> When:
        report = self._report
        if verdict.cause == "node_fault":
            for fault in report.faults:
                if fault.blame == "hardware":
                    return fault.time_ns
        if verdict.cause == "stall" and report.latest_stall:
            return report.latest_stall.when
        return Stretch(test.start_ns, test.end_ns) if test else report.duration_ns

    @cached_property
    def _test_indexes(self) -> dict[str, int]:
        """Maps a test's name to the index of its last failed or unfinished attempt, or else of its first."""
        indexes: dict[str, int] = {}
        for index, test in enumerate(self._report.tests):
            name = _as_quoted(test.id)
            went_wrong = test.has_failed or not test.finished
            if went_wrong or name not in indexes:
                indexes[name] = index
        return indexes


def _chart_of(subject: Subject) -> str | None:
    """The UUID of the chart that shows the subject best."""
    return _HOST if subject.is_host else next(iter(subject.uuids), None)


def _as_quoted(name: str) -> str:
    """The name as it appears between the quotes in a sentence."""
    return quoted(name)[1:-1]


def _pattern_of(labels: list[str]) -> re.Pattern[str]:
    """Matches any of the devices' labels, but not "GPU 1" in "GPU 10"."""
    longest_first = sorted(labels, key=len, reverse=True)
    choices = "|".join(map(re.escape, longest_first)) if labels else _NOTHING
    return re.compile(rf"({choices})(?!\d)")
