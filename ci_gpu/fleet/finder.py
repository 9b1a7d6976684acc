"""Finds and opens the reports and recordings at a path, searching folders and archives recursively."""

import gc
import os
import tempfile
from collections.abc import Iterator

from ci_gpu.analysis.build_report import build_report
from ci_gpu.baseline.storage.file import is_baseline
from ci_gpu.fleet import archives
from ci_gpu.model.errors import UserError, Warn
from ci_gpu.recording.limits import MemoryLimit, TooLarge
from ci_gpu.recording.reader import WHY_UNREADABLE, open_recording, segment_paths
from ci_gpu.report.compact_list import MOST_PLAIN_TESTS, PackedList
from ci_gpu.report.formats import json_report
from ci_gpu.report.formats.json_totals import read_totals
from ci_gpu.report.types import Report, TestReport
from ci_gpu.settings.declarations import Settings

_MAX_ARCHIVE_DEPTH = 3

LabelledReport = tuple[str, Report]
"""A path for use in messages, and the report found there. The path may point inside an archive."""


class ReportFinder:
    """Opens every report, recording and archive under a path.

    `skip` is called with a message for each unusable file. With `totals_only`, each run of a recording
    becomes a separate report, and reports may lack the fields in `json_totals.DETAILS`.
    """

    def __init__(self, skip: Warn, *, totals_only: bool) -> None:
        self._skip = skip
        self._totals_only = totals_only

    def reports_at(self, path: str) -> Iterator[LabelledReport]:
        """Yields the reports at or under a path, opening each file only when it is needed."""
        return self._reports_below(path, label=path, unpacker=None, depth=0)

    def _reports_below(
        self, top: str, label: str, unpacker: archives.Unpacker | None, depth: int
    ) -> Iterator[LabelledReport]:
        """Yields the reports under `top`, which messages call `label`.

        `depth` is the number of archives that enclose `top`. `unpacker` belongs to the outermost archive.
        """
        paths = list(self._paths_below(top)) if os.path.isdir(top) else [top]
        if not paths:
            self._skip(f"{label}: it holds no report and no recording")
        for path in paths:
            own_label = label + path.removeprefix(top)
            if archives.is_archive(path):
                yield from self._reports_in_archive(path, own_label, unpacker, depth + 1)
            else:
                yield from self._reports_in_file(path, own_label, unpacker)

    def _reports_in_file(
        self, path: str, label: str, unpacker: archives.Unpacker | None
    ) -> Iterator[LabelledReport]:
        limit = unpacker.memory if unpacker else MemoryLimit()
        try:
            totals = read_totals(path, limit) if self._totals_only else None
            reports = [totals] if totals else _open_reports(path, limit)
        except UserError as error:
            if unpacker and isinstance(error, TooLarge):
                raise  # Abandon the rest of the archive too.
            self._skip(f"{label}: {error}")
            return
        while reports:  # Pop each report, so that it is freed as soon as the caller is done with it.
            yield label, reports.pop(0)

    def _reports_in_archive(
        self, path: str, label: str, outer: archives.Unpacker | None, depth: int
    ) -> Iterator[LabelledReport]:
        if depth > _MAX_ARCHIVE_DEPTH:
            self._skip(f"{label}: it lies in {_MAX_ARCHIVE_DEPTH} other archives")
            return
        unpacker = outer or archives.Unpacker()
        with tempfile.TemporaryDirectory(prefix="ci-gpu-") as folder:
            try:
                unpacker.unpack(path, folder)
            except UserError as error:
                self._skip(f"{label}: {error}")
                return
            try:
                yield from self._reports_below(folder, label, unpacker, depth)
            except TooLarge as error:
                if outer:
                    raise
                self._skip(f"{label}: {error}")

    def _paths_below(self, top: str) -> Iterator[str]:
        def skip_folder(error: OSError) -> None:
            self._skip(f"{error.filename}: {error.strerror}")

        for folder, subfolders, names in os.walk(top, onerror=skip_folder):
            subfolders.sort()
            segments = list(segment_paths(folder).values())
            if segments and not self._totals_only:
                subfolders.clear()  # Reports inside a recording's folder only repeat the recording.
                yield folder
                continue
            yield from segments
            paths = (os.path.join(folder, name) for name in sorted(names) if _may_name_reports(name))
            yield from filter(_may_hold_reports, paths)


def _may_name_reports(name: str) -> bool:
    if name.startswith("._"):  # macOS adds such files to an archive
        return False
    return name.lower().endswith((".json", *archives.ENDINGS))


def _may_hold_reports(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    if not os.access(path, os.R_OK):
        return True  # Keep an unreadable file, so that opening it reports the error.
    return not is_baseline(path)


def _open_reports(path: str, limit: MemoryLimit) -> list[Report]:
    """Opens a recording or a JSON file. Raises UserError with a message that does not include the path."""
    is_folder = os.path.isdir(path)
    # A .jsonl file is either a segment of a recording, or has one JSON report per line.
    may_be_segment = path.endswith(".jsonl") and os.path.isfile(path)
    if is_folder or may_be_segment:
        report = build_report(open_recording(path, limit), Settings(), timelines=False)
        gc.collect(generation=0)  # A replay leaves cycles, and the caller may have paused the collector.
        if len(report.tests) > MOST_PLAIN_TESTS:  # These are packed already.
            return [report]
        if report.runs:
            return [report._replace(tests=PackedList(TestReport, report.tests))]  # many reports may be kept
        if is_folder:
            raise UserError(f"no record in it can be read: {WHY_UNREADABLE}")
    try:
        with open(path, "rb") as stream:
            return list(json_report.read(stream, limit))
    except OSError as error:
        raise UserError(f"cannot read it: {error.strerror}") from None
