"""The probe's loop: it keeps the schedule, and shares the time between the kinds of read."""

import math
from collections.abc import Iterator, Sequence

from ci_gpu.devices.source import MetricValues, Source
from ci_gpu.devices.stand_by import StandBy
from ci_gpu.model.devices import Device, Health
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import GapReason, Sample
from ci_gpu.model.units import NS_PER_MS, NS_PER_S
from ci_gpu.sampler.probe.channel import Channel
from ci_gpu.sampler.probe.fill_in import FillIn
from ci_gpu.sampler.probe.main_reads import MainReads
from ci_gpu.sampler.probe.mask_watch import MaskWatch
from ci_gpu.sampler.probe.optional_reads import OptionalReads
from ci_gpu.sampler.probe.ownership import Ownership
from ci_gpu.sampler.probe.peaks import Peaks
from ci_gpu.sampler.probe.processes import ProcessTracker
from ci_gpu.sampler.probe.schedule import Schedule
from ci_gpu.sampler.protocol import Command, Done, Finish, Look, Pace, Skip, Start, Tick
from ci_gpu.settings import timeouts

_MAIN_READS_SHARE = 0.85  # of a tick; the rest is for events and a step of something else
_PREPARE_NS = NS_PER_S // 10
_BUSY_HOST_NS = NS_PER_S // 4  # a quick driver's tick that overruns by less was only held up
_QUICK_SENSORS_NS = 20 * NS_PER_MS  # for all of them
_STEPS_AT_ONCE_NS = 2 * NS_PER_MS  # between two looks at the commands
_IDLE_NS = 3600 * NS_PER_S


class Poller:
    """One open source. In order: main reads, events, memory between ticks, and the optional reads."""

    def __init__(
        self,
        source: Source,
        devices: Sequence[Device],
        ownership: Ownership,
        channel: Channel,
        stand_bys: Sequence[StandBy],
        mask_watch: MaskWatch | None,
    ) -> None:
        self._mask_watch = mask_watch
        self._source = source
        self._all_devices = devices
        self._channel = channel
        self._now_ns = source.host.clock.now_ns
        self._peaks = Peaks(channel.send)
        self._processes = ProcessTracker(source, ownership, channel.send)
        self._main = MainReads(source, self._processes, self._peaks)
        self._optional = OptionalReads(source, devices, channel.send)
        self._fill_in = FillIn(
            source, devices, stand_bys, self._optional.note_source, self._optional.is_believable
        )
        self._counts_j: dict[str, float] = {}  # each energy counter's latest value
        self._values: dict[str, MetricValues] = {
            device.uuid: {} for device in devices
        }  # used again each tick
        self._schedule: Schedule | None = None
        self._why_late: GapReason = "suspended"
        self._peak_interval_ns: int | None = None
        self._next_memory_ns = 0
        self._is_sensors_turn = self._are_sensors_quick = self._has_looked = False
        self._obey(Skip(source.host.set_aside))

    def prepare(self) -> tuple[Device, ...]:
        """On a quick driver, the inventory and the state of health are known before the job begins."""
        until_ns = self._now_ns() + _PREPARE_NS
        while self._optional.has_steps and self._now_ns() < until_ns:
            self._optional.step()
        inventories = self._optional.take_inventories()
        return tuple(d._replace(inventory=inventories[d.uuid]) for d in self._all_devices)

    def run(self) -> None:
        """Raises EOFError once the probe is dismissed."""
        while True:
            wake_ns = self._work(self._schedule) if self._schedule else self._now_ns() + _IDLE_NS
            if (command := self._channel.next_command(wake_ns)) is not None:
                self._obey(command)

    def _obey(self, command: Command) -> None:
        now_ns = self._now_ns()
        if isinstance(command, Start):
            interval_ns = round(self._source.host.interval_s * NS_PER_S)
            self._schedule = Schedule(command.any_tick_ns or now_ns, interval_ns, now_ns)
        elif isinstance(command, Pace):
            self._peak_interval_ns = command.peak_interval_ns if self._source.reads_memory_alone else None
            self._source.host.lock_budget.in_tests = command.in_tests
        elif isinstance(command, Skip):
            self._devices = [device for device in self._all_devices if device.uuid not in command.uuids]
            self._processes.waiting.clear()
            self._optional.use(self._devices)
        else:
            self._look(command) if isinstance(command, Look) else self._finish(command)
            self._optional.send_inventories()
            self._channel.send(Done())

    def _work(self, schedule: Schedule) -> int:
        """Does what is due, and returns when to come back."""
        now_ns = self._now_ns()
        schedule.skip_late_ticks(now_ns)
        self._processes.follow_tests(self._channel.heartbeat.overlapping_tests())
        if now_ns >= schedule.next_tick_ns:
            if self._channel.has_unrecorded_tick:  # a sample is in the recording before the next is taken
                return now_ns + min(schedule.tolerance_ns // 4, 10 * NS_PER_MS)
            self._tick(schedule)
        elif self._is_memory_due(now_ns, schedule.next_tick_ns):
            self._read_memory(schedule.next_tick_ns)
        elif self._optional.has_steps and now_ns + self._main.call_ns < schedule.next_tick_ns:
            self._optional.step()
            while self._optional.has_steps and self._now_ns() < now_ns + _STEPS_AT_ONCE_NS:
                self._optional.step()
            self._optional.send_settled_inventories()
        else:
            return self._sleep_until_ns(now_ns, schedule.next_tick_ns)
        end_ns = self._now_ns()
        if end_ns > schedule.next_tick_ns:
            is_held_up = self._main.is_quick and not self._source.is_slow and end_ns - now_ns < _BUSY_HOST_NS
            self._why_late = "suspended" if is_held_up else "slow_driver"
        return 0 if self._optional.has_steps else self._sleep_until_ns(end_ns, schedule.next_tick_ns)

    def _sleep_until_ns(self, now_ns: int, next_tick_ns: int) -> int:
        due_ns = max(now_ns, self._next_memory_ns)
        return due_ns if self._is_memory_due(due_ns, next_tick_ns) else next_tick_ns

    def _tick(self, schedule: Schedule) -> None:
        tick_ns = schedule.take_tick()
        sample = self._read_main(tick_ns + schedule.interval_ns * _MAIN_READS_SHARE)
        self._next_memory_ns = self._now_ns() + (self._peak_interval_ns or 0) - sample.duration_ns
        sample = self._with_optional_reads(sample, schedule.next_tick_ns)
        is_slow = self._source.is_slow or not self._source.reads_all_at_once
        self._peaks.flush()
        self._optional.send_settled_inventories()
        self._channel.send(Tick(tick_ns, self._why_late, "slow_driver" if is_slow else "timeout", sample))
        self._why_late = "suspended"

    def _read_main(self, until_ns: float) -> Sample:
        return (
            self._main.read_sample(self._devices, until_ns) if self._devices else Sample(self._now_ns(), ())
        )

    def _with_optional_reads(self, sample: Sample, until_ns: int) -> Sample:
        metrics = self._metrics_of(sample)
        self._read_events()
        start_ns = self._now_ns()
        is_quick = self._main.is_quick
        until_ns += _BUSY_HOST_NS if is_quick else -self._main.call_ns
        if is_quick and self._are_sensors_quick:
            self._optional.read_all_sensors(metrics, until_ns)
        elif is_quick or start_ns < until_ns or not self._main.has_listed:  # a list is this tick's extra call
            self._take_turns(self._optional.read_sensors(metrics), until_ns)
        self._are_sensors_quick = self._now_ns() - start_ns < _QUICK_SENSORS_NS
        return self._completed(sample, metrics)

    def _take_turns(self, sensors: Iterator[bool], until_ns: int) -> None:
        optional = self._optional
        is_quick = self._main.is_quick
        while True:  # one step at least, so that nothing starves
            self._is_sensors_turn = is_quick or (optional.has_subscribed and not self._is_sensors_turn)
            if not self._is_sensors_turn and optional.has_steps:
                optional.step()
            elif not next(sensors, False):
                break
            now_ns = self._now_ns()
            if now_ns > until_ns or (not is_quick and self._source.host.is_ending()):
                break
            if not is_quick and self._is_memory_due(now_ns, until_ns):
                self._read_memory(until_ns)

    def _metrics_of(self, sample: Sample) -> dict[str, MetricValues]:
        metrics = {}
        for reading in sample.readings:
            values = metrics[reading.uuid] = self._values[reading.uuid]
            values.update(zip(Reading._fields, reading))  # noqa: B905 - for speed
            values["memory_peak_bytes"] = self._peaks.take_peak(reading)
        return metrics

    def _completed(
        self, sample: Sample, metrics: dict[str, MetricValues], wait_s: float | None = None
    ) -> Sample:
        for uuid, values in metrics.items():
            if values["power_w"] is not None and not self._optional.is_believable(uuid, values["power_w"]):
                values["power_w"] = None
        self._fill_in.complete(metrics, self._optional.sensed, wait_s)
        self._optional.sensed.clear()
        readings = []
        for uuid, values in metrics.items():
            if (count_j := values["energy_j"]) is not None:
                if count_j == self._counts_j.get(uuid) and (values["power_w"] or values["utilization"]):
                    values["energy_j"] = None  # a counter that stands still under load says nothing
                self._counts_j[uuid] = count_j
            readings.append(tuple.__new__(Reading, values.values()))
        return Sample(sample.time_ns, tuple(readings), sample.duration_ns)

    def _read_events(self) -> None:
        if self._mask_watch:
            for found in self._mask_watch.take_found():
                self._channel.send(found)
        for _ in self._optional.read_events():
            self._channel.flush()

    def _is_memory_due(self, now_ns: int, next_tick_ns: int) -> bool:
        if not self._peak_interval_ns or now_ns < self._next_memory_ns:
            return False
        # Otherwise the tick will do.
        return now_ns + max(self._peak_interval_ns // 4, self._main.call_ns) < next_tick_ns

    def _read_memory(self, next_tick_ns: int) -> None:
        assert self._peak_interval_ns
        start_ns = self._now_ns()
        devices = self._main.worth_reading(self._devices, self._peak_interval_ns)
        if self._main.is_quick or start_ns + self._main.call_ns * len(devices) < next_tick_ns:
            self._main.read_memory(devices)
            self._channel.flush()
        # At most half of the time, since the workload needs the driver too.
        self._next_memory_ns = start_ns + max(self._peak_interval_ns, 2 * (self._now_ns() - start_ns))

    def _look(self, command: Look) -> None:
        budget = self._source.host.lock_budget
        optional = self._optional
        budget.is_lifted = not self._has_looked
        self._has_looked = True
        sample = self._read_main(math.inf)
        budget.is_lifted = False
        self._read_events()
        if any(reading.status == "lost" for reading in sample.readings):  # it may be asking for a reset
            optional.begin_health(0)
        self._step_health(math.inf)
        metrics = self._metrics_of(sample)
        sensors = optional.read_sensors(metrics)
        until_ns = self._now_ns() + command.optional_s * NS_PER_S
        while self._now_ns() < until_ns and (next(sensors, False) or optional.has_steps):
            optional.step()
        sample = self._completed(sample, metrics, min(command.optional_s, timeouts.FILL_IN_S))
        self._channel.send(Tick(sample.time_ns, "suspended", "timeout", sample))

    def _finish(self, command: Finish) -> None:
        """The sampler may not wait for all of it, so the most telling comes first and is sent at once."""
        self._schedule, start_ns = None, self._now_ns()
        self._optional.send_inventories()
        self._peaks.flush()
        self._read_events()
        self._channel.flush()
        self._optional.begin_health(start_ns)
        self._step_health(len(self._devices))  # the gravest of each
        if command.reads_memory and self._source.reads_memory_alone:
            self._main.read_memory(self._main.worth_reading(self._devices, NS_PER_S * 3 // 2))
        self._peaks.flush()
        self._channel.flush()
        if self._main.is_quick and not self._source.reads_all_at_once:
            for uuid in self._main.find_lost(self._devices):
                self._channel.send(Health(uuid, is_lost=True))
        self._step_health(math.inf)

    def _step_health(self, most_steps: float) -> None:
        while self._optional.has_health_steps and most_steps > 0:
            self._optional.step_health()
            self._channel.flush()
            most_steps -= 1
