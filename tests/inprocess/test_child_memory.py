"""When a test's subprocess reads its counters, and how much it sends."""

import threading
from types import SimpleNamespace

import pytest

from ci_gpu.inprocess import child_memory
from ci_gpu.inprocess.allocators import Allocator, AllocatorReading

GIB = 1 << 30


class FakeAllocator(Allocator):
    def __init__(self):
        super().__init__(0, dict)
        self.reading = AllocatorReading()

    def hold(self, size_gib):
        peak_bytes = max(self.reading.peak_bytes, size_gib * GIB)
        self.reading = AllocatorReading(size_gib * GIB, peak_bytes, size_gib * GIB, peak_bytes)

    def read(self):
        return self.reading


@pytest.fixture
def child(monkeypatch):
    """A reporter with one allocator, a clock that the test moves, and a method `answer` that it watches."""
    child = SimpleNamespace(allocator=FakeAllocator(), sent=[], now_ns=10**12, answer=lambda: "answer")
    new = [child.allocator]

    def send(*_, counters, has_exited, may_skip, **__):
        child.may_skip = may_skip
        child.sent.append((counters[0].most_reserved_bytes // GIB, has_exited))

    frameworks = SimpleNamespace(new_allocators=lambda: [new.pop()] if new else [])
    monkeypatch.setattr(child_memory, "Frameworks", lambda _: frameworks)
    monkeypatch.setattr(child_memory, "Sender", lambda _: SimpleNamespace(send=send, identity=str))
    monkeypatch.setattr(child_memory, "now_ns", lambda: child.now_ns)
    child.reporter = child_memory.ChildMemoryReporter("", "1:1")
    child.reporter._wrap_answer(child, "answer")
    return child


def test_only_a_change_is_sent_and_nothing_after_the_exit(child):
    child.allocator.hold(2)
    assert [child.answer(), child.answer()] == ["answer", "answer"]
    child.allocator.hold(5)
    child.allocator.hold(2)
    child.reporter.before_exit()
    child.allocator.hold(9)
    child.answer()
    assert child.sent == [(2, False), (5, True)]


def test_a_busy_server_sends_ten_messages_a_second_and_loses_no_new_peak(child):
    for step in range(10_000):  # ten seconds
        child.now_ns += 1_000_000
        child.allocator.hold(40 if step == 5_003 else 1 + step % 7)
        child.answer()
    assert len(child.sent) == pytest.approx(100 + 10 * 10, abs=2)  # a burst, and then the steady rate
    assert (40, False) in child.sent


@pytest.mark.parametrize("sizes", [7, 1], ids=["changing", "unchanged"])
def test_no_reading_is_skipped_unannounced_and_a_rest_ends_the_skipping(child, sizes):
    readings = []

    def slow_read():
        child.now_ns += 100_000
        readings.append(child.allocator.reading)
        return readings[-1]

    child.allocator.read = slow_read
    for step in range(10_000):
        child.now_ns += 1_000_000
        child.allocator.hold(1 + step % sizes)
        count_before = len(readings)
        child.answer()
        assert len(readings) > count_before or child.may_skip
    assert len(readings) < 5_000
    assert len(child.sent) < 220
    child.now_ns += 10**9
    child.answer()
    assert not child.may_skip


def test_a_watchdogs_thread_never_waits_for_the_allocator(child):
    child.allocator.hold(2)
    for action in (child.answer, child.reporter.before_exit):
        thread = threading.Thread(target=action)
        thread.start()
        thread.join()
    assert child.sent == []


def test_an_allocator_that_fails_does_not_fail_the_answer(child):
    child.allocator.read = lambda: 1 / 0
    assert (child.answer(), child.sent) == ("answer", [])
