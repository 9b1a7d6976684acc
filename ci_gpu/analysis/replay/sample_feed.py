"""Passes a run's ticks, host samples and process lists to the trackers that know nothing of tests."""

from itertools import groupby
from operator import attrgetter

from ci_gpu.analysis.devices.run_devices import RunDevices
from ci_gpu.analysis.idle.tracker import IdleTime
from ci_gpu.analysis.replay.tally import Tally
from ci_gpu.analysis.replay.ticks import Tick
from ci_gpu.model.meters import highest
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import Processes

_uuids = attrgetter("uuids")


class SampleFeed:
    """Collects records, and gives each tracker all of them in turn.

    Short loops over many records are faster than one long path for each, and a track takes many readings in
    one call. Call `flush` before a change of the run's devices or its phase, and before a gap.
    """

    def __init__(self, tally: Tally, devices: RunDevices, idle: IdleTime, offset_ns: int) -> None:
        self.samples: list[Tick | HostSample] = []  # in time order
        self.lists: list[Processes] = []
        self._tally = tally
        self._devices = devices
        self._idle = idle
        self._offset_ns = offset_ns
        # The highest device utilization since the last host sample.
        self._top_utilization: float | None = None

    def flush(self) -> None:
        """Passes on the records that have been collected."""
        for listed in self.lists:
            self._devices.add_list(listed)
        self.lists.clear()
        if not self.samples:
            return
        samples = list(map(self._in_report_time, self.samples))
        self.samples.clear()
        self._add_to_devices([sample for sample in samples if isinstance(sample, Tick)])
        self._add_to_idle(samples)
        self._add_to_host(samples)

    def _in_report_time(self, sample: Tick | HostSample) -> Tick | HostSample:
        if isinstance(sample, Tick):
            return sample
        # `_make` is twice as fast as `_replace`.
        return HostSample._make((sample.time_ns + self._offset_ns, *sample[1:]))

    def _add_to_devices(self, ticks: list[Tick]) -> None:
        for tick in ticks:
            self._tally.devices.utilization.add_sample(tick.load)
        for uuids, alike in groupby(ticks, _uuids):
            self._devices.add_samples(uuids, [tick.sample for tick in alike])

    def _add_to_idle(self, samples: list[Tick | HostSample]) -> None:
        for sample in samples:
            if isinstance(sample, Tick):
                self._idle.add_readings(sample.time_ns + self._offset_ns, sample.uuids, sample.utilizations)
            else:
                self._idle.add_host(sample)

    def _add_to_host(self, samples: list[Tick | HostSample]) -> None:
        for sample in samples:
            if not isinstance(sample, Tick):
                self._tally.host.add(sample, self._top_utilization)
                self._top_utilization = None
            elif sample.load:
                _, _, top = sample.load
                self._top_utilization = highest(self._top_utilization, top)
