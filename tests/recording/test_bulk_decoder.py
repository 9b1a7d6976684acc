"""The fast path for whole recordings gives what the ordinary decoder gives."""

import json

import pytest

from ci_gpu.model.devices import Process
from ci_gpu.model.metrics import HostSample, Reading
from ci_gpu.model.records import ChildMemory, Counters, Mark, MemoryReads, Processes, Sample
from ci_gpu.recording import bulk_decoder
from ci_gpu.recording.bulk_decoder import decode_in_bulk
from ci_gpu.recording.codec import decode, encode, seal
from tests.recording.damage import OTHER_VALUES, Swapper

COUNTERS = Counters("torch", "GPU-0", end_bytes=5, is_used=True)
FREQUENT = [
    Sample(1, (Reading("GPU-0", 90, 5, power_w=70.0, throttle_reasons=("power",)), Reading("GPU-1")), 2),
    HostSample(1, 2, 1, 0.5, process="python", frameworks=("torch",)),
    Mark(1, "test_end", "a", "1:2", counters=(COUNTERS,), fixture_ticks=((1, 2),)),
    Processes(1, "GPU-0", (Process(7, 5, lineage=("7:1",)),)),
    Processes(1, "GPU-0", None),
    MemoryReads(1, {"GPU-0": 5}, (2, 3)),
    ChildMemory(1, "7:1", "1:2", (COUNTERS,)),
]


@pytest.mark.parametrize("record", FREQUENT)
def test_a_frequent_record_takes_the_fast_path(record, monkeypatch):
    monkeypatch.delattr(bulk_decoder, "decode")
    entry = decode_in_bulk(encode(5, record))
    assert entry.number == 5
    assert repr(entry.record) == repr(record)  # `==` would take 90.0 for 90, and any tuple for a record


@pytest.mark.parametrize("record", FREQUENT)
def test_an_odd_line_is_decoded_as_usual(record):
    line = encode(5, record)
    fields = json.loads(line)
    del fields["crc"]
    odd_values = (*OTHER_VALUES, float("nan"), 10**30, "\udc80", [])
    lines = [seal(swapped) for _, swapped in Swapper(odd_values, 1).swaps(fields, set())]
    lines += [seal({key: fields[key] for key in fields if key != missing}) for missing in fields]
    lines += [
        seal(fields | {"later": 1}),
        line.replace(b'"n":5', b'"n":6'),
        line[:-9],
        b"\xef\xbb\xbf" + line,
    ]
    for odd in lines:
        assert repr(decode_in_bulk(odd)) == repr(decode(odd)), odd
