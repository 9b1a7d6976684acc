"""Finds the runs in a recording's segments, and yields the records of each run."""

from collections.abc import Iterator, Sequence

from ci_gpu.model.job import Job
from ci_gpu.model.records import Record, RunStart, Unknown
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.reader import Segment


def runs_in_order(segments: Sequence[Segment]) -> list[tuple[RunStart, Segment]]:
    """Returns each run with its segment, oldest first. Duplicate runs, as in a copy, are returned once."""
    runs: dict[tuple[str, int], tuple[RunStart, Segment]] = {}
    for segment in segments:
        if first := next(segment.entries(), None):
            run = first.record if isinstance(first.record, RunStart) else stand_in_run(first.record.time_ns)
            runs.setdefault((run.run_id, run.time_ns), (run, segment))
    return sorted(runs.values(), key=lambda pair: pair[0].time_ns)


def records(run: RunStart, segment: Segment) -> Iterator[Record]:
    """Yields a run's first record, and then its segment's other records of known types."""
    from ci_gpu.recording.bulk_decoder import decode_in_bulk  # msgspec is too heavy for the sampling path

    yield run
    for _, record in segment.entries(decode=decode_in_bulk):
        if type(record) not in (RunStart, Unknown):
            yield record


def stand_in_run(time_ns: int) -> RunStart:
    """Returns a placeholder RunStart for a segment whose first record was lost."""
    return RunStart(time_ns, run_id="", interval_ns=NS_PER_S, job=Job(host=""))
