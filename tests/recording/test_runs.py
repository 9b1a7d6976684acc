"""Yields the records of a run, with the decoder that suits the recording's size."""

import pytest

from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Note, Sample
from ci_gpu.recording import bulk_decoder
from ci_gpu.recording.reader import open_recording
from ci_gpu.recording.runs import records, stand_in_run
from ci_gpu.recording.writer import LiveSegment
from tests.support.recordings import write_records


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


def test_every_note_of_a_long_recording_is_found(tmp_path):
    messages = [f"note {number}" * 10 for number in range(2000)]  # so that some lie across a block's end
    write_records(tmp_path, [stand_in_run(0), *(Note(1, message) for message in messages)])
    [segment] = open_recording(str(tmp_path))
    assert segment.notes() == messages
