"""Makes links from what a block is about. A link is a URL fragment for `address.js`."""

from functools import cached_property
from urllib.parse import urlencode

from ci_gpu.model.phrasing import quoted
from ci_gpu.model.units import NS_PER_MS
from ci_gpu.report.blocks import Subject
from ci_gpu.report.types import Report, Stretch

_HOST = "host"  # used in place of a UUID to link to the host's chart

When = Stretch | int | None
"""A span of time, a moment, or None for the whole job."""


class Links:
    """Makes the links of one report's page."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._charts: dict[str | None, int | str] = {_HOST: _HOST}  # maps a UUID to its `gpu` link field
        self._charts.update({device.uuid: index for index, device in enumerate(report.devices)})

    def to(self, uuid: str | None = None, when: When = None, test_id: str | None = None) -> str:
        """The link that shows a device's chart, a time and a test. Without a device, the test's own opens."""
        if isinstance(when, int):
            when = Stretch(when, when)
        fields = {
            "gpu": self._charts.get(uuid),
            "at": f"{when.start_ns // NS_PER_MS}-{when.end_ns // NS_PER_MS}" if when else None,
            "test": self._test_indexes.get(test_id) if test_id else None,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        return f"#{urlencode(given)}" if given else "#all"

    def to_subject(self, subject: Subject) -> str:
        """The link that shows what a block is about: its chart, its time and its first test."""
        return self.to(self.chart_of(subject), subject.when, next(iter(subject.tests), None))

    def to_tests(self, subject: Subject | None) -> dict[str, str]:
        """A link to each of the subject's tests that the report has, by the test's quoted name."""
        if subject is None:
            return {}
        uuid = subject.uuids[0] if len(subject.uuids) == 1 else None
        test_ids = [test_id for test_id in subject.tests if test_id in self._test_indexes]
        return {quoted(test_id): self.to(uuid, test_id=test_id) for test_id in test_ids}

    def chart_of(self, subject: Subject) -> str | None:
        """The UUID of the chart that shows the subject best. None if it is about all devices alike."""
        if subject.is_host:
            return _HOST
        if len(subject.uuids) == len(self._report.devices) > 1:
            return None
        return next(iter(subject.uuids), None)

    @cached_property
    def _test_indexes(self) -> dict[str, int]:
        """Maps a test's id to the index of its last failed or unfinished attempt, or else of its first."""
        indexes: dict[str, int] = {}
        for index, test in enumerate(self._report.tests):
            went_wrong = test.has_failed or not test.finished
            if went_wrong or test.id not in indexes:
                indexes[test.id] = index
        return indexes
