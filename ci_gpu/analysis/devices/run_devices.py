"""Follows which devices one run has, as they come and go."""

from collections.abc import Callable, Collection

from ci_gpu.analysis.devices.track import DeviceTrack
from ci_gpu.model.devices import Device, is_mask
from ci_gpu.model.records import Counters, Devices, RunStart, Sample
from ci_gpu.report.types import OutsideDevice
from ci_gpu.settings.thresholds import START_UP_NS


class RunDevices:
    """Hands one run's readings to its devices' tracks. Times are Unix times, and UUIDs are the records'.

    `track_of` gives a device's track, which outlasts the run. So does `outside_mask`, which is added to.
    """

    def __init__(
        self,
        run: RunStart,
        offset_ns: int,
        track_of: Callable[[Device], DeviceTrack],
        outside_mask: dict[str, OutsideDevice],
    ) -> None:
        self.by_uuid: dict[str, Device] = {}  # all that the run has had
        self.tracks: dict[str, DeviceTrack] = {}  # of those that it has now
        self.narrowed_by: dict[str, str | None] = {}  # by vendor
        self.has_unwatched_mask = False
        self._interval_ns = run.interval_ns
        self._offset_ns = offset_ns
        self._track_of = track_of
        self._outside_mask = outside_mask
        self._expected_from_ns = run.time_ns + START_UP_NS
        self._joined_ns: dict[str, int] = {}  # of those that came later than their vendor's first
        self._early_gap_ns: int | None = None  # the first gap that came before its devices were listed

    @property
    def has_any(self) -> bool:
        """Whether the run has listed a device."""
        return bool(self.narrowed_by)

    def reported_uuid(self, uuid: str) -> str:
        """The UUID that the device has in the Report."""
        return self.by_uuid[uuid].uuid if uuid in self.by_uuid else uuid

    def begin_job(self, time_ns: int) -> None:
        """Notes that the watched command began, so that no earlier sample is missed."""
        self._expected_from_ns = max(self._expected_from_ns, time_ns)

    def add_listing(self, listing: Devices) -> list[str]:
        """Takes one vendor's devices from now on, and returns the UUIDs of those that are gone."""
        listed_uuids = {device.uuid for device in listing.devices}
        vendors_uuids = [uuid for uuid in self.tracks if self.by_uuid[uuid].vendor == listing.vendor]
        dropped_uuids = [uuid for uuid in vendors_uuids if uuid not in listed_uuids]
        for uuid in dropped_uuids:
            self._drop(uuid, listing.time_ns)
        for device in listing.devices:
            if device.uuid not in self.tracks:
                self._take_listed(device, listing)
            track = self.tracks[device.uuid]
            track.add_inventory(device)
            self.by_uuid[device.uuid] = track.device
        if listing.devices:
            self.narrowed_by[listing.vendor] = listing.narrowed_by
            self.has_unwatched_mask |= is_mask(listing.narrowed_by) and not listing.watches_mask
        return dropped_uuids

    def add_sample(self, sample: Sample) -> None:
        """Takes one tick's readings."""
        time_ns = sample.time_ns
        for reading in sample.readings:
            track = self.tracks.get(reading.uuid)
            if track is None:  # the record that lists it was lost, so only its UUID is known
                track = self._take(Device(reading.uuid, len(self.by_uuid), "unknown", "", ""))
            track.add(time_ns, reading)

    def add_gap(self, time_ns: int, uuids: Collection[str]) -> None:
        """Notes that these devices gave no sample from that time on."""
        tracks = [self.tracks[uuid] for uuid in uuids if uuid in self.tracks]
        if not tracks and self._early_gap_ns is None:
            self._early_gap_ns = time_ns
        for track in tracks:
            track.add_gap(time_ns)

    def add_frameworks(self, names: Collection[str]) -> None:
        """Takes the frameworks that the job has loaded, any of which may use any device."""
        for track in self.tracks.values():
            track.add_frameworks(names)

    def add_counters(self, counters: Counters, uuid: str | None) -> None:
        """Takes a test's counters on the device with that UUID, which is None if it is not the run's."""
        if uuid is None:
            if self._shows_work_outside_mask(counters):
                outside_uuid = "GPU-" + counters.uuid.removeprefix("GPU-")
                self._outside_mask.setdefault(outside_uuid, OutsideDevice(outside_uuid))
        elif uuid in self.tracks:
            self.tracks[uuid].add_frameworks([counters.framework])

    def add_outside_mask(self, device: OutsideDevice) -> None:
        """Notes that the sampler saw a process of the job on a device outside its mask."""
        self._outside_mask[device.uuid] = device

    def close(self, end_ns: int) -> None:
        """Ends every device's part in the run."""
        for uuid in list(self.tracks):
            self._drop(uuid, end_ns)

    def _take_listed(self, device: Device, listing: Devices) -> None:
        track = self._take(device)
        if listing.vendor in self.narrowed_by:
            self._joined_ns[device.uuid] = listing.time_ns
        elif self._early_gap_ns is not None:
            track.add_gap(self._early_gap_ns)

    def _take(self, device: Device) -> DeviceTrack:
        track = self._track_of(device)
        track.open(self._interval_ns, self._offset_ns)
        self.tracks[device.uuid] = track
        self.by_uuid[device.uuid] = track.device
        return track

    def _drop(self, uuid: str, time_ns: int) -> None:
        expected_from_ns = self._joined_ns.pop(uuid, self._expected_from_ns)
        self.tracks.pop(uuid).close(expected_from_ns, time_ns)

    def _shows_work_outside_mask(self, counters: Counters) -> bool:
        """Whether counters that match none of the run's devices are surely of another."""
        if not counters.is_used or not counters.uuid:
            return False
        if not is_mask(self.narrowed_by.get("nvidia")):
            return False
        # Only a whole NVIDIA GPU is sure to have the same UUID in a framework as in the driver.
        return all(map(_is_whole_nvidia_gpu, self.by_uuid.values()))


def _is_whole_nvidia_gpu(device: Device) -> bool:
    if device.mask_value is None:
        return False
    return device.mask_value.startswith("GPU-")
