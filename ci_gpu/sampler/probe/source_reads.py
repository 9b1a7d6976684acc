"""Holds every kind of read of one open source, and takes the reads that follow no schedule."""

import math
from collections.abc import Sequence

from ci_gpu.devices.common.stand_by import StandBy
from ci_gpu.devices.source import Source
from ci_gpu.model.devices import Device, Health
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.probe.channel import ProbeChannel
from ci_gpu.sampler.probe.main_reads import MainReads
from ci_gpu.sampler.probe.mask_watch import MaskWatch
from ci_gpu.sampler.probe.optional_reads import OptionalReads
from ci_gpu.sampler.probe.ownership import Ownership
from ci_gpu.sampler.probe.peaks import Peaks
from ci_gpu.sampler.probe.processes import ProcessTracker
from ci_gpu.sampler.probe.sample_builder import SampleBuilder
from ci_gpu.settings import timeouts

_LAST_MEMORY_INTERVAL_NS = NS_PER_S * 3 // 2  # Passed to `worth_reading`, which budgets a third of it.


class SourceReads:
    """The reads of one open source. A `Poller` decides when each is taken."""

    def __init__(
        self,
        source: Source,
        devices: Sequence[Device],
        ownership: Ownership,
        channel: ProbeChannel,
        stand_bys: Sequence[StandBy],
        mask_watch: MaskWatch | None,
    ) -> None:
        self.peaks = Peaks(channel.send)
        self.processes = ProcessTracker(source, ownership, channel.send)
        self.main = MainReads(source, self.processes, self.peaks)
        self.optional = OptionalReads(source, devices, channel.send)
        self.builder = SampleBuilder(source, devices, stand_bys, self.optional)
        self._health = self.optional.health
        self._source = source
        self._channel = channel
        self._mask_watch = mask_watch
        self._now_ns = source.host.clock.now_ns
        self._has_looked = False

    def read_events(self) -> None:
        """Sends what the driver and the mask watch have announced since the last call."""
        if self._mask_watch:
            for found in self._mask_watch.take_found():
                self._channel.send(found)
        for _ in self._health.read_events():
            self._channel.flush()

    def look(self, devices: Sequence[Device], optional_s: float) -> None:
        """Takes one whole sample, however long that takes."""
        budget = self._source.host.lock_budget
        budget.is_lifted = not self._has_looked  # the first look lists every device's processes
        self._has_looked = True
        time_ns, metrics, duration_ns = self.main.read_sample(devices, math.inf)
        budget.is_lifted = False
        self.read_events()
        # Reread health, because the driver may report that a lost device needs a reset.
        if any(values["status"] == "lost" for values in metrics.values()):
            self._health.begin_round(not_before_ns=0)
        self._step_health(math.inf)
        sensors = self.optional.sensors.read_in_turn(metrics)
        until_ns = self._now_ns() + optional_s * NS_PER_S
        while self._now_ns() < until_ns:
            has_read_sensor = next(sensors, False)
            if not has_read_sensor and not self.optional.has_steps:
                break
            self.optional.step()
        rows = self.builder.rows(metrics, min(optional_s, timeouts.FILL_IN_S))
        self._channel.send_tick((time_ns, "suspended", "timeout", time_ns, rows, duration_ns))

    def read_last(self, devices: Sequence[Device], *, reads_memory: bool) -> None:
        """Reads events and health once more, before the driver is released.

        The sidecar may not wait for all of it, so the most important data is read first and sent immediately.
        """
        start_ns = self._now_ns()
        self.optional.inventory.send_if_changed()
        self.peaks.flush()
        self.read_events()
        self._channel.flush()
        self._health.begin_round(start_ns)
        self._step_health(len(devices))  # each device's most serious indicator
        if reads_memory and self._source.reads_memory_alone:
            self.main.read_memory(self.main.worth_reading(devices, _LAST_MEMORY_INTERVAL_NS))
        self.peaks.flush()
        self._channel.flush()
        if self.main.is_quick and not self._source.reads_all_at_once:
            for uuid in self.main.find_lost(devices):
                self._channel.send(Health(uuid, is_lost=True))
        self._step_health(math.inf)

    def _step_health(self, max_steps: float) -> None:
        """Continues the current health round, and sends each step's result immediately."""
        steps = 0
        while self._health.steps and steps < max_steps:
            self._health.step()
            self._channel.flush()
            steps += 1
