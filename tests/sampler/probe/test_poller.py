"""The real poller and NVML source on eight simulated GPUs, with a clock that only calls and sleeps move."""

from collections import Counter

import pytest

from ci_gpu.devices.common.lock_budget import LockBudget
from ci_gpu.devices.nvidia import SOURCES
from ci_gpu.model.units import GIB, NS_PER_MS, NS_PER_S
from ci_gpu.sampler.probe.ownership import Ownership
from ci_gpu.sampler.probe.poller import Poller
from ci_gpu.sampler.protocol import Inventories, OwnershipHints, StartTicks, TickResult
from tests.support.sources import make_host

START_NS = 1000 * NS_PER_S


class VirtualProbe:
    """It stands in for the probe's clock, channel and heartbeat."""

    overlapping_tests = 0
    has_unrecorded_tick = False

    def __init__(self, call_ms, seconds):
        self.heartbeat = self
        self.messages = []
        self._now_ns = START_NS
        self._call_ns = call_ms * NS_PER_MS
        self._seconds = seconds
        self._end_ns = None

    def now_ns(self):
        return self._now_ns

    def on_call(self):
        self._now_ns += self._call_ns

    def send(self, message):
        self.messages.append(message)

    def send_tick(self, tick):
        self.messages.append(TickResult.unpack(tick))

    def flush(self):
        pass

    def next_command(self, until_ns):
        if self._end_ns is None:
            self._end_ns = self._now_ns + self._seconds * NS_PER_S
            return StartTicks(None)
        self._now_ns = max(self._now_ns + 1, until_ns)
        if self._now_ns >= self._end_ns:
            raise EOFError
        return None


@pytest.fixture
def poll(program, nvidia):
    """Returns the messages of that many seconds, at one tick a second."""

    def poll(call_ms, seconds):
        for gpu in nvidia.add_gpus(8, utilization=40):
            gpu.hold(GIB)
        nvidia.load()
        probe = VirtualProbe(call_ms, seconds)
        host = make_host(program.env, program.sysroot, on_call=probe.on_call)
        host = host._replace(clock=probe, lock_budget=LockBudget(lambda: probe.now_ns() / NS_PER_S))
        source = SOURCES["nvml"](host)
        try:
            ownership = Ownership(OwnershipHints(), None, {}, pids_are_local=False)
            poller = Poller(source, source.discover(), ownership, probe, [], None)
            poller.prepare()
            with pytest.raises(EOFError):
                poller.run()
        finally:
            source.close()
        return probe.messages

    return poll


def ticks_in(messages):
    return [message for message in messages if isinstance(message, TickResult)]


def readings_in(messages):
    return [reading for tick in ticks_in(messages) for reading in tick.sample.readings]


def test_at_25_ms_every_gpu_is_in_nine_ticks_of_ten_and_nothing_starves(poll):
    messages = poll(call_ms=25, seconds=60)
    readings = readings_in(messages)
    turns = Counter(reading.uuid for reading in readings if reading.utilization == 40)
    assert (len(turns), min(turns.values()) >= 54) == (8, True)
    assert {reading.uuid for reading in readings if reading.power_w} == set(turns)
    inventories = [message for message in messages if isinstance(message, Inventories)][-1]
    assert [inventory["fan_percent"] for inventory in inventories.by_uuid.values()] == [30] * 8


def test_at_120_ms_the_gpus_take_even_turns(poll):
    messages = poll(call_ms=120, seconds=60)
    turns = Counter(reading.uuid for reading in readings_in(messages))
    assert len(turns) == 8
    assert 10 <= min(turns.values()) >= max(turns.values()) - 1
    assert {tick.why_missing for tick in ticks_in(messages)} == {"slow_driver"}
    assert max(len(tick.sample.readings) for tick in ticks_in(messages)) < 8


def test_gpus_that_take_turns_keep_their_order_and_each_has_the_time_of_its_own_read(poll):
    messages = poll(call_ms=120, seconds=20)
    uuids = list(dict.fromkeys(reading.uuid for reading in readings_in(messages)))
    for tick in ticks_in(messages):
        places = [uuids.index(reading.uuid) for reading in tick.sample.readings]
        assert places == sorted(places)
    by_time = sorted(readings_in(messages), key=lambda reading: reading.read_start_ns)
    assert [reading.uuid for reading in by_time[:24]] == uuids * 3
    assert min(reading.read_end_ns - reading.read_start_ns for reading in by_time) >= 240 * NS_PER_MS
