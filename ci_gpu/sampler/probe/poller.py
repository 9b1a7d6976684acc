"""The probe's main loop, which runs the tick schedule and divides time among the kinds of read."""

from collections.abc import Iterator, Sequence

from ci_gpu.devices.common.stand_by import StandBy
from ci_gpu.devices.source import Source
from ci_gpu.model.devices import Device
from ci_gpu.model.records import GapReason
from ci_gpu.model.units import NS_PER_MS, NS_PER_S
from ci_gpu.sampler.probe.channel import ProbeChannel
from ci_gpu.sampler.probe.main_reads import SampleMetrics
from ci_gpu.sampler.probe.mask_watch import MaskWatch
from ci_gpu.sampler.probe.ownership import Ownership
from ci_gpu.sampler.probe.schedule import TickSchedule
from ci_gpu.sampler.probe.source_reads import SourceReads
from ci_gpu.sampler.protocol import (
    Command,
    CommandDone,
    FinishTicks,
    FollowTasks,
    LookOnce,
    Pace,
    SkipDevices,
    StartTicks,
)

_MAIN_READS_SHARE = 0.85  # The share of a tick for utilization and memory. The rest is for other reads.
_PREPARE_NS = NS_PER_S // 10
_BUSY_HOST_NS = NS_PER_S // 4  # On a quick driver, a shorter overrun is attributed to a busy host.
_QUICK_SENSORS_NS = 20 * NS_PER_MS  # Sensors count as quick if reading all of them takes less than this.
_STEPS_AT_ONCE_NS = 2 * NS_PER_MS  # How long optional steps may run between two checks for a command.
_MAX_RECORDING_POLL_NS = 10 * NS_PER_MS
_IDLE_NS = 3600 * NS_PER_S
_AT_ONCE_NS = 0  # A wake-up time in the past, meaning "do not sleep".


class Poller:
    """Polls one open source, and carries out the sidecar's commands.

    When time is short, the priorities are: utilization and memory at each tick, the driver's events, memory
    between ticks, and last the optional reads.
    """

    def __init__(
        self,
        source: Source,
        devices: Sequence[Device],
        ownership: Ownership,
        channel: ProbeChannel,
        stand_bys: Sequence[StandBy],
        mask_watch: MaskWatch | None,
    ) -> None:
        self._source = source
        self._all_devices = devices
        self._devices = devices  # those that are not skipped
        self._channel = channel
        self._mask_watch = mask_watch
        self._now_ns = source.host.clock.now_ns
        self._reads = SourceReads(source, devices, ownership, channel, stand_bys, mask_watch)
        self._processes = self._reads.processes
        self._main = self._reads.main
        self._optional = self._reads.optional
        self._sensors = self._optional.sensors
        self._inventory = self._optional.inventory
        self._schedule: TickSchedule | None = None
        self._why_late: GapReason = "suspended"  # The gap reason to report if the next tick is late.
        self._peak_interval_ns = 0  # 0: memory is read only at ticks
        self._next_memory_ns = 0
        self._is_sensors_turn = False
        self._are_sensors_quick = False
        self._skip(source.host.set_aside)

    def prepare(self) -> tuple[Device, ...]:
        """Briefly reads inventory and health, and returns the devices with the inventory read so far.

        On a quick driver, both are then complete before the job begins.
        """
        self._take_optional_steps(self._now_ns() + _PREPARE_NS)
        inventories = self._inventory.take()
        return tuple(device._replace(inventory=inventories[device.uuid]) for device in self._all_devices)

    def run(self) -> None:
        """Works until the probe is dismissed, and then raises EOFError."""
        while True:
            wake_ns = self._work(self._schedule) if self._schedule else self._now_ns() + _IDLE_NS
            command = self._channel.next_command(wake_ns)
            if command is not None:
                self._handle_command(command)

    def _handle_command(self, command: Command) -> None:
        match command:
            case StartTicks():
                self._start(command)
            case Pace():
                self._set_pace(command)
            case SkipDevices():
                self._skip(command.uuids)
            case FollowTasks() if self._mask_watch:
                self._mask_watch.follow(command.pids)
            case LookOnce():
                self._reads.look(self._devices, command.optional_s)
                self._send_done()
            case FinishTicks():
                self._schedule = None
                self._reads.read_last(self._devices, reads_memory=command.reads_memory)
                self._send_done()

    def _start(self, command: StartTicks) -> None:
        now_ns = self._now_ns()
        any_tick_ns = now_ns if command.any_tick_ns is None else command.any_tick_ns
        interval_ns = round(self._source.host.interval_s * NS_PER_S)
        self._schedule = TickSchedule(any_tick_ns, interval_ns, now_ns)

    def _set_pace(self, pace: Pace) -> None:
        self._peak_interval_ns = 0
        if pace.peak_interval_ns and self._source.reads_memory_alone:
            self._peak_interval_ns = pace.peak_interval_ns
        self._source.host.lock_budget.in_tests = pace.in_tests

    def _skip(self, uuids: frozenset[str]) -> None:
        self._devices = [device for device in self._all_devices if device.uuid not in uuids]
        self._processes.clear_queue()
        self._optional.use(self._devices)

    def _send_done(self) -> None:
        self._inventory.send_if_changed()
        self._channel.send(CommandDone())

    def _work(self, schedule: TickSchedule) -> int:
        """Does the most urgent work that is due, and returns when it should be called again."""
        now_ns = self._now_ns()
        schedule.skip_late_ticks(now_ns)
        self._processes.follow_tests(self._channel.heartbeat.overlapping_tests)
        if now_ns >= schedule.next_tick_ns:
            if self._channel.has_unrecorded_tick:  # Wait until the previous sample is recorded.
                return now_ns + min(schedule.tolerance_ns // 4, _MAX_RECORDING_POLL_NS)
            self._tick(schedule)
        elif self._is_memory_due(now_ns, schedule.next_tick_ns):
            self._read_memory(schedule.next_tick_ns)
        elif self._optional.has_steps and now_ns + self._main.call_ns < schedule.next_tick_ns:
            self._optional.step()
            self._take_optional_steps(now_ns + _STEPS_AT_ONCE_NS)
            self._inventory.send_if_complete()
        else:
            return self._next_due_ns(now_ns, schedule.next_tick_ns)
        end_ns = self._now_ns()
        if end_ns > schedule.next_tick_ns:
            self._why_late = self._reason_for_overrun(end_ns - now_ns)
        if self._optional.has_steps:
            return _AT_ONCE_NS
        return self._next_due_ns(end_ns, schedule.next_tick_ns)

    def _take_optional_steps(self, until_ns: int) -> None:
        while self._optional.has_steps and self._now_ns() < until_ns:
            self._optional.step()

    def _reason_for_overrun(self, work_ns: int) -> GapReason:
        """Returns the gap reason for work that ran into the next tick: a slow driver or a busy host."""
        if self._source.is_slow or not self._main.is_quick:
            return "slow_driver"
        return "suspended" if work_ns < _BUSY_HOST_NS else "slow_driver"

    def _next_due_ns(self, now_ns: int, next_tick_ns: int) -> int:
        """Returns the time of the next read of memory, or of the next tick if that comes first."""
        if self._peak_interval_ns == 0:
            return next_tick_ns
        memory_ns = max(now_ns, self._next_memory_ns)
        return memory_ns if self._is_memory_due(memory_ns, next_tick_ns) else next_tick_ns

    def _tick(self, schedule: TickSchedule) -> None:
        tick_ns = schedule.take_tick()
        until_ns = tick_ns + schedule.interval_ns * _MAIN_READS_SHARE
        time_ns, metrics, duration_ns = self._main.read_sample(self._devices, until_ns)
        self._next_memory_ns = self._now_ns() - duration_ns + self._peak_interval_ns
        if self._reads.peaks.has_reads:
            self._reads.peaks.add_to(metrics)
        self._reads.read_events()
        self._read_sensors(metrics, schedule.next_tick_ns)
        rows = self._reads.builder.rows(metrics)
        if self._reads.peaks.has_reads:
            self._reads.peaks.flush()
        if self._inventory.has_unsent:
            self._inventory.send_if_complete()
        # Devices read one by one are omitted only for lack of time, whereas a tool may have failed to answer.
        lacks_time = self._source.is_slow or not self._source.reads_all_at_once
        why_missing: GapReason = "slow_driver" if lacks_time else "timeout"
        self._channel.send_tick((tick_ns, self._why_late, why_missing, time_ns, rows, duration_ns))
        self._why_late = "suspended"

    def _read_sensors(self, metrics: SampleMetrics, next_tick_ns: int) -> None:
        """Adds as many sensor values to `metrics` as this tick has time for."""
        start_ns = self._now_ns()
        if not self._main.is_quick:
            until_ns = next_tick_ns - self._main.call_ns
            # A tick may overrun by one call, unless listing processes has already used that allowance.
            if start_ns < until_ns or not self._main.has_listed:
                self._share_time_of_slow_driver(self._sensors.read_in_turn(metrics), until_ns)
        elif self._are_sensors_quick:
            self._sensors.read_all(metrics, next_tick_ns + _BUSY_HOST_NS)
        else:
            self._is_sensors_turn = True
            for _ in self._sensors.read_in_turn(metrics):
                if self._now_ns() > next_tick_ns + _BUSY_HOST_NS:
                    break
        self._are_sensors_quick = self._now_ns() - start_ns < _QUICK_SENSORS_NS

    def _share_time_of_slow_driver(self, sensors: Iterator[bool], until_ns: int) -> None:
        """Alternates between sensors and the other optional reads, and reads memory whenever it is due.

        It always takes at least one step, so that no kind of read is starved.
        """
        while True:
            self._is_sensors_turn = not self._is_sensors_turn and not self._optional.health.unsubscribed
            if not self._is_sensors_turn and self._optional.has_steps:
                self._optional.step()
            elif not next(sensors, False):
                return
            now_ns = self._now_ns()
            if now_ns > until_ns or self._source.host.is_ending():
                return
            if self._is_memory_due(now_ns, until_ns):
                self._read_memory(until_ns)

    def _is_memory_due(self, now_ns: int, next_tick_ns: int) -> bool:
        """Whether to read memory between ticks now. It is skipped shortly before a tick, which reads it."""
        if self._peak_interval_ns == 0 or now_ns < self._next_memory_ns:
            return False
        return now_ns + max(self._peak_interval_ns // 4, self._main.call_ns) < next_tick_ns

    def _read_memory(self, next_tick_ns: int) -> None:
        start_ns = self._now_ns()
        devices = self._main.worth_reading(self._devices, self._peak_interval_ns)
        ends_before_tick = start_ns + self._main.call_ns * len(devices) < next_tick_ns
        if ends_before_tick or self._main.is_quick:
            self._main.read_memory(devices)
            self._channel.flush()
        # Spend at most half of the time on these reads, because the workload needs the driver too.
        duration_ns = self._now_ns() - start_ns
        self._next_memory_ns = start_ns + max(self._peak_interval_ns, 2 * duration_ns)
