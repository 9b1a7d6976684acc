"""Finds the runs in a recording's segments, and yields the records of each run."""

import os
from collections.abc import Iterator, Sequence

from ci_gpu.model.job import Job
from ci_gpu.model.records import Record, RunStart, Unknown
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.codec import decode
from ci_gpu.recording.reader import Decode, Segment

_LEAST_BYTES_FOR_BULK = 1 << 19  # Below this, importing msgspec takes longer than msgspec saves.


def runs_in_order(segments: Sequence[Segment]) -> list[tuple[RunStart, Segment]]:
    """Returns each run with its segment, oldest first. Duplicate runs, as in a copy, are returned once."""
    runs: dict[tuple[str, int], tuple[RunStart, Segment]] = {}
    for segment in segments:
        if first := next(segment.entries(), None):
            run = first.record if isinstance(first.record, RunStart) else stand_in_run(first.record.time_ns)
            runs.setdefault((run.run_id, run.time_ns), (run, segment))
    return sorted(runs.values(), key=lambda pair: pair[0].time_ns)


def records(segment: Segment) -> Iterator[Record]:
    """Yields a segment's records of known types, after the first, which `runs_in_order` returns."""
    for _, record in segment.entries(decode=_fastest_decoder(segment)):
        if type(record) not in (RunStart, Unknown):
            yield record


def _fastest_decoder(segment: Segment) -> Decode:
    try:
        size_bytes = os.path.getsize(segment.path)
    except OSError:  # A sampler on a full disk holds its records in memory.
        return decode
    if size_bytes < _LEAST_BYTES_FOR_BULK:
        return decode
    from ci_gpu.recording.bulk_decoder import decode_in_bulk

    return decode_in_bulk


def stand_in_run(time_ns: int) -> RunStart:
    """Returns a placeholder RunStart for a segment whose first record was lost."""
    return RunStart(time_ns, run_id="", interval_ns=NS_PER_S, job=Job(host=""))
