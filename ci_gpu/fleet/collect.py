"""Finds and opens reports and recordings, so that each run counts once."""

import os
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ci_gpu.analysis.build_report import build_report
from ci_gpu.baseline.file import is_baseline
from ci_gpu.baseline.identity import job_identity, run_ids
from ci_gpu.fleet import archives
from ci_gpu.model.errors import UserError, Warn
from ci_gpu.recording.limits import MemoryLimit, TooLarge
from ci_gpu.recording.reader import WHY_UNREADABLE, open_recording, segment_paths
from ci_gpu.report.formats import json_report
from ci_gpu.report.types import Report
from ci_gpu.settings.declarations import Settings

_MAX_NESTING = 3  # of archives


class Collected(NamedTuple):
    """The reports that were found, and what was left out."""

    reports: list[Report]
    skipped: list[str]  # a line for each file: its path, and why
    repeats: int


def collect(paths: Sequence[str], warn: Warn, *, whole: bool = False) -> Collected:
    """Unless `whole`, each run of a recording is a report of its own, and has no tests or phases."""
    skipped: list[str] = []

    def skip(message: str) -> None:
        skipped.append(message)
        warn(f"skipped {message}")

    finder = _Finder(skip, splits_recordings=not whole)
    found = [
        (label, report if whole else report._replace(tests=(), phases=(), gaps=()))
        for path in paths
        for label, report in finder.named(path)
    ]
    reports, repeats = _once_each(found, skip)
    return Collected(reports, skipped, repeats)


def each_report(paths: Sequence[str], warn: Warn | None = None) -> Iterator[tuple[str, Report]]:
    """With its path, one at a time. Without `warn`, whatever cannot be used raises UserError."""

    def skip(message: str) -> None:
        if not warn:
            raise UserError(message)
        warn(f"skipped {message}")

    for path in paths:
        yield from _Finder(skip, splits_recordings=False).named(path)


def open_report(path: str) -> Report:
    """A recording, or a file with one JSON report."""
    report, *more = (report for _, report in each_report([path]))
    if more:
        raise UserError(f"{path}: it holds several reports")
    return report


class _Finder:
    """A folder stands for every report, recording and archive below it."""

    def __init__(self, skip: Warn, *, splits_recordings: bool) -> None:
        self._skip = skip
        self._splits_recordings = splits_recordings

    def named(self, path: str) -> Iterator[tuple[str, Report]]:
        return self._within(path, path, None, 0)

    def _within(
        self, top: str, label: str, unpacker: archives.Unpacker | None, depth: int
    ) -> Iterator[tuple[str, Report]]:
        paths = list(self._paths_below(top)) if os.path.isdir(top) else [top]
        if not paths:
            self._skip(f"{label}: it holds no report and no recording")
        for path in paths:
            name = label + path.removeprefix(top)
            if os.path.isfile(path) and path.lower().endswith(archives.ENDINGS):
                yield from self._unpacked(path, name, unpacker or archives.Unpacker(), depth + 1)
                continue
            try:
                reports = _open_reports(path, unpacker.memory if unpacker else MemoryLimit())
            except UserError as error:
                if unpacker and isinstance(error, TooLarge):
                    raise  # the rest of the archive is not tried
                self._skip(f"{name}: {error}")
                continue
            while reports:  # so that nothing here keeps one that its reader is done with
                yield name, reports.pop(0)

    def _unpacked(
        self, path: str, label: str, unpacker: archives.Unpacker, depth: int
    ) -> Iterator[tuple[str, Report]]:
        with tempfile.TemporaryDirectory(prefix="ci-gpu-") as folder:
            try:
                if depth > _MAX_NESTING:
                    raise UserError(f"it lies in {_MAX_NESTING} other archives")
                unpacker.unpack(path, folder)
            except UserError as error:
                self._skip(f"{label}: {error}")
                return
            try:
                yield from self._within(folder, label, unpacker, depth)
            except TooLarge as error:
                if depth > 1:
                    raise
                self._skip(f"{label}: {error}")

    def _paths_below(self, top: str) -> Iterator[str]:
        for folder, folders, names in os.walk(
            top, onerror=lambda e: self._skip(f"{e.filename}: {e.strerror}")
        ):
            folders.sort()
            segments = list(segment_paths(folder).values())
            if segments and not self._splits_recordings:
                folders.clear()  # the reports beside it are its own
                yield folder
                continue
            yield from segments
            # The "._" files are what macOS adds to an archive.
            wanted = (
                n for n in sorted(names) if n.lower().endswith((".json", *archives.ENDINGS)) and n[:2] != "._"
            )
            paths = filter(os.path.isfile, (os.path.join(folder, name) for name in wanted))
            yield from (path for path in paths if not (os.access(path, os.R_OK) and is_baseline(path)))


def _open_reports(path: str, limit: MemoryLimit) -> list[Report]:
    """Raises UserError, which lacks the path."""
    if os.path.isdir(path) or (path.endswith(".jsonl") and os.path.isfile(path)):
        report = build_report(open_recording(path, limit), Settings(), timelines=False)
        if report.runs:
            return [report]
        if os.path.isdir(path):
            raise UserError(f"no record in it can be read: {WHY_UNREADABLE}")
    try:
        with open(path, "rb") as stream:
            return list(json_report.read(stream, limit))
    except OSError as error:
        raise UserError(f"cannot read it: {error.strerror}") from None


def _once_each(found: list[tuple[str, Report]], skip: Warn) -> tuple[list[Report], int]:
    """Of two accounts of a run the longer is kept, since the other was made before the run ended."""
    reports = []
    repeats = 0
    seen: set[Hashable] = set()
    has_ids: dict[Hashable, bool] = {}  # by what tells one run from another where ids are lacking
    for path, report in sorted(
        found, key=lambda pair: (-round(pair[1].duration_ns, -6), -len(run_ids(pair[1])))
    ):
        ids = run_ids(report)
        job = report.job
        uuids = frozenset(device.uuid for device in report.devices)
        traits = (
            job_identity(job),
            (job.start, uuids) if job.start else repr((report.duration_ns, report.devices)),
        )
        if ids & seen and not ids <= seen:
            skip(f"{path}: some of its runs are also in another report")
        elif ids & seen or (traits in has_ids and not (ids and has_ids[traits])):
            repeats += 1
        else:
            reports.append(report)
            seen |= ids
            has_ids[traits] = bool(ids)
    return reports, repeats
