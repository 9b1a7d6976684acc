"""The record of what was sent, on a disk that fails."""

import errno
import gc
import os
import shutil
import stat
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest

from ci_gpu.model.job import Delivery
from ci_gpu.recording import writer
from ci_gpu.recording.checkpoint import read_delivery
from ci_gpu.recording.locks import SAMPLER_LOCK, take_lock
from tests.export.rig import Rig, sampled_seconds
from tests.support.receiver import Reply
from tests.support.waiting import wait_for


def checkpoint_of(rig):
    return Path(rig.segment.path).with_suffix(".delivery")


def test_bounds_are_on_disk_and_private_before_the_request_is_answered(receiver, rig_for):
    receiver.always = "silent"
    rig = rig_for(receiver)
    assert rig.on_disk() == Delivery(unsent=1)
    rig.sample(30)
    wait_for(lambda: receiver.requests)
    assert rig.on_disk() == Delivery(unsent=2)
    assert stat.S_IMODE(checkpoint_of(rig).stat().st_mode) == 0o600
    rig.finish(timeout_s=0.1)


def test_a_run_with_nowhere_to_send_owes_nothing_and_can_be_sent_later(receiver, make_rig):
    rig = make_rig(live=False)
    rig.sample(40)
    rig.finish()
    assert rig.on_disk() == rig.flush() == Delivery()
    assert rig.flush(endpoint=receiver.url) == rig.on_disk() == Delivery(sent=2)


def test_export_goes_on_without_a_disk(receiver, tmp_path):
    (tmp_path / "file").touch()
    rig = Rig(tmp_path / "file" / "recording", endpoint=receiver.url)
    rig.sample(40)
    rig.finish()
    assert sampled_seconds(receiver) == list(range(40))
    assert read_delivery(rig.segment) == Delivery(sent=2)


def test_the_checkpoint_is_put_back_with_a_removed_recording(receiver, rig_for):
    rig = rig_for(receiver)
    rig.sample(30)
    wait_for(lambda: rig.on_disk().sent)
    shutil.rmtree(rig.segment.directory)
    rig.sample(5)
    rig.finish()
    assert rig.on_disk() == Delivery(sent=2)
    assert sampled_seconds(receiver) == list(range(35))


@pytest.mark.parametrize("harm", ["damage", "cut", "remove"])
def test_a_harmed_checkpoint_costs_no_sample_and_changes_no_span(receiver, rig_for, harm):
    receiver.always = 404
    rig = rig_for(receiver, test_spans=True, trace_budget_bytes=60_000)
    for number in range(25):
        rig.mark("test_start", f"test_{number}")
        rig.sample(4)
        rig.mark("test_end", f"test_{number}", -0.6)
    rig.finish()
    receiver.always = None
    intact = checkpoint_of(rig).read_bytes()
    rig.flush(endpoint=receiver.url)
    expected = receiver.spans()
    receiver.requests.clear()

    harmed = {
        "damage": intact.replace(b'"first":0,', b'"first":7,'),
        "cut": intact[: len(intact) // 2],
        "remove": b"",
    }
    assert harmed[harm] != intact
    checkpoint_of(rig).write_bytes(harmed[harm])
    assert rig.flush(endpoint=receiver.url).unsent == rig.on_disk().unsent == 0
    assert receiver.spans() == expected
    assert sampled_seconds(receiver) == list(range(100))


def test_an_earlier_runs_checkpoint_is_not_believed(receiver, rig_for, monkeypatch):
    first = rig_for(receiver)
    first.sample()
    first.finish()
    os.unlink(first.segment.path)
    monkeypatch.setattr("tests.export.rig.RUN_ID", "f" * 32)
    second = rig_for(receiver)
    second.sample()
    second.finish()
    assert len({span.span_id for span in receiver.spans()}) == 4


def test_a_backlog_takes_next_to_no_memory(receiver, rig_for):
    receiver.go_down()
    rig = rig_for(receiver, batch_interval_s=100)

    def bytes_after(batches):
        rig.sample(1000)
        wait_for(lambda: rig.on_disk().unsent > batches and rig.warnings)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    bytes_after(10)
    tracemalloc.start()
    try:
        sizes = [bytes_after(batches) for batches in range(20, 70, 10)]
    finally:
        tracemalloc.stop()
    rig.finish()
    assert min(sizes[-2:]) - sizes[0] < 300_000  # the records of 3,000 ticks alone would take over 1 MB


@pytest.fixture
def disk(monkeypatch):
    """Takes no record while `is_full`, and memory holds about 100 ticks of two GPUs."""
    disk, write = SimpleNamespace(is_full=False), writer.LiveSegment._write

    def write_unless_full(segment, line):
        if disk.is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(segment, line)

    monkeypatch.setattr(writer.LiveSegment, "_write", write_unless_full)
    monkeypatch.setattr(writer, "MAX_HELD_BYTES", 25_000)
    return disk


def sample_batches(rig, count):
    for _ in range(count):
        closed = rig.on_disk().unsent
        rig.sample(30)
        wait_for(lambda closed=closed: rig.on_disk().unsent > closed)


def is_told_of_loss(rig):
    return any(warning.startswith("some samples are lost") for warning in rig.warnings)


@pytest.mark.parametrize("metrics", [False, True])
@pytest.mark.parametrize("by_flush", [False, True])
def test_a_batch_that_memory_dropped_is_lost_and_not_sent(receiver, rig_for, disk, metrics, by_flush):
    receiver.always = Reply(503, retry_after=500)
    rig = rig_for(receiver, metrics=metrics)
    sample_batches(rig, 1)
    wait_for(lambda: len(receiver.requests) > metrics and rig.on_disk().last_error)
    disk.is_full = True
    sample_batches(rig, 8)
    disk.is_full, receiver.always = False, None
    rig.sample(1)
    if by_flush:
        rig.finish(timeout_s=10)
        rig.flush(endpoint=receiver.url)
    else:
        rig.skip(600)
        rig.finish()
    batches = len(receiver.spans("ci.gpu.samples"))
    assert 4 < batches < 8
    error = f"the samples of {10 - batches} batches were lost before they could be sent"
    assert rig.on_disk()[:4] == Delivery(sent=batches, last_error=error)[:4]
    assert is_told_of_loss(rig)


def test_what_is_only_in_memory_at_the_end_is_not_promised_to_flush(receiver, rig_for, disk):
    receiver.always = 404
    rig = rig_for(receiver)
    sample_batches(rig, 1)
    disk.is_full = True
    sample_batches(rig, 2)
    rig.finish()
    assert read_delivery(rig.segment)[:2] == (0, 2)  # the first batch, and the job span
    assert read_delivery(rig.segment).last_error.startswith("the samples of 2 batches were lost")
    assert is_told_of_loss(rig)
    receiver.always = None
    assert rig.flush(endpoint=receiver.url).unsent == 0
    assert [span.name for span in receiver.spans()] == ["ci.gpu.samples", "ci.gpu.job"]


def test_with_neither_disk_nor_receiver_nothing_is_said_to_be_kept(receiver, tmp_path):
    (tmp_path / "file").touch()
    receiver.always = 404
    rig = Rig(tmp_path / "file" / "recording", endpoint=receiver.url)
    rig.sample(40)
    rig.finish()
    error = "the samples of 2 batches were lost before they could be sent"
    assert read_delivery(rig.segment) == Delivery(last_error=error)
    assert not any("stays in the recording" in warning for warning in rig.warnings)


def test_flush_leaves_to_a_live_sampler_what_only_its_memory_holds(receiver, rig_for, disk):
    receiver.always = Reply(503, retry_after=500)
    rig = rig_for(receiver)
    lock = take_lock(os.path.join(rig.segment.directory, SAMPLER_LOCK))
    rig.sample(10)
    disk.is_full = True
    sample_batches(rig, 2)
    wait_for(lambda: rig.on_disk().last_error, "the pause to begin")
    receiver.always = None
    assert rig.flush(endpoint=receiver.url).sent == 0
    os.close(lock)
    rig.skip(600)
    rig.finish()
    assert sampled_seconds(receiver) == list(range(70))


def test_a_batch_that_memory_dropped_is_not_taken_for_spooled(make_rig, disk, tmp_path):
    spool = tmp_path / "spool"
    spool.touch()
    rig = make_rig({"CI_INFRA_OTEL_SPOOL_DIR": str(spool)})
    disk.is_full = True
    sample_batches(rig, 8)
    spool.unlink()
    rig.finish()
    spooled = sum('"ci.gpu.samples"' in path.read_text() for path in spool.iterdir())
    assert 2 < spooled < 8
    assert rig.on_disk()[:2] == (spooled + 1, 0)  # and the job span's
    assert is_told_of_loss(rig)
