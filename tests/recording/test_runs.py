"""Yields the records of a run, with the decoder that suits the recording's size."""

import pytest

from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Sample
from ci_gpu.recording import bulk_decoder
from ci_gpu.recording.runs import records, stand_in_run
from ci_gpu.recording.writer import LiveSegment


@pytest.mark.parametrize(("count", "is_read_in_bulk"), [(100, False), (1000, True)])
def test_only_a_long_recording_is_read_in_bulk(tmp_path, monkeypatch, count, is_read_in_bulk):
    run = stand_in_run(0)
    samples = [Sample(time_ns, (Reading("GPU-0", 90, 5),) * 40, 1) for time_ns in range(count)]
    segment = LiveSegment(str(tmp_path), pytest.fail)
    for record in (run, *samples):
        segment.append(record)
    segment.flush()
    lines = []
    parse = bulk_decoder._parse
    monkeypatch.setattr(bulk_decoder, "_parse", lambda line: lines.append(line) or parse(line))
    assert list(records(segment)) == samples
    assert bool(lines) == is_read_in_bulk
    segment.close()
