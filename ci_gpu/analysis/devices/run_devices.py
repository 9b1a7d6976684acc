"""Tracks which devices one run has, as devices appear and disappear."""

from collections.abc import Callable, Collection, Sequence

from ci_gpu.analysis.devices.track import DeviceTrack
from ci_gpu.model.devices import Device, is_mask
from ci_gpu.model.records import Counters, Devices, Processes, RunStart, Sample
from ci_gpu.report.types import OutsideDevice
from ci_gpu.settings.thresholds import START_UP_NS


class RunDevices:
    """Routes one run's readings to its devices' tracks. It uses Unix times and the recorded UUIDs.

    `track_of` returns a device's track, which outlives the run. `outside_mask` is shared by all runs, and
    this class adds to it.
    """

    def __init__(
        self,
        run: RunStart,
        offset_ns: int,
        track_of: Callable[[Device], DeviceTrack],
        outside_mask: dict[str, OutsideDevice],
    ) -> None:
        self.by_uuid: dict[str, Device] = {}  # every device that the run has had
        self.tracks: dict[str, DeviceTrack] = {}  # the tracks of the run's current devices
        self.narrowed_by: dict[str, str | None] = {}  # what selected the devices, by vendor
        self.has_unwatched_mask = False
        self._tracked_uuids: tuple[str, ...] = ()  # known to have tracks, which saves a look at each tick
        self._interval_ns = run.interval_ns
        self._offset_ns = offset_ns
        self._track_of = track_of
        self._outside_mask = outside_mask
        self._expected_from_ns = run.time_ns + START_UP_NS
        # When each device appeared, if that was after its vendor's first listing.
        self._joined_ns: dict[str, int] = {}
        # The time of the first gap recorded before its devices were listed.
        self._early_gap_ns: int | None = None

    @property
    def has_any(self) -> bool:
        """Whether the run has listed a device."""
        return bool(self.narrowed_by)

    def reported_uuid(self, uuid: str) -> str:
        """The UUID that the device has in the Report."""
        return self.by_uuid[uuid].uuid if uuid in self.by_uuid else uuid

    def begin_job(self, time_ns: int) -> None:
        """Records that the watched command began. Samples before this time do not count as missing."""
        self._expected_from_ns = max(self._expected_from_ns, time_ns)

    def add_listing(self, listing: Devices) -> list[str]:
        """Replaces the current devices of one vendor, and returns the UUIDs of the devices that are gone."""
        listed_uuids = {device.uuid for device in listing.devices}
        vendors_uuids = [uuid for uuid in self.tracks if self.by_uuid[uuid].vendor == listing.vendor]
        dropped_uuids = [uuid for uuid in vendors_uuids if uuid not in listed_uuids]
        for uuid in dropped_uuids:
            self._close_track(uuid, listing.time_ns)
        for device in listing.devices:
            if device.uuid not in self.tracks:
                self._open_listed_track(device, listing)
            track = self.tracks[device.uuid]
            track.add_inventory(device)
            self.by_uuid[device.uuid] = track.device
        if listing.devices:
            self.narrowed_by[listing.vendor] = listing.narrowed_by
            self.has_unwatched_mask |= is_mask(listing.narrowed_by) and not listing.watches_mask
        return dropped_uuids

    def tracks_all(self, uuids: tuple[str, ...]) -> bool:
        """Whether each of these devices has a track."""
        if uuids is not self._tracked_uuids and not self.tracks.keys() >= set(uuids):
            return False
        self._tracked_uuids = uuids
        return True

    def add_unlisted(self, uuids: Sequence[str]) -> None:
        """Opens a track for each of these sampled devices that has none, since its listing was lost."""
        for uuid in uuids:
            if uuid not in self.tracks:
                self._open_track(Device(uuid, len(self.by_uuid), "unknown", "", ""))

    def add_samples(self, uuids: Sequence[str], samples: Sequence[Sample]) -> None:
        """Adds some ticks in time order, each of which has the readings of the devices with these UUIDs."""
        times_ns = [sample.time_ns + self._offset_ns for sample in samples]
        by_device = zip(*[sample.readings for sample in samples], strict=True)
        for uuid, readings in zip(uuids, by_device, strict=True):
            self.tracks[uuid].add(times_ns, readings)

    def add_list(self, listed: Processes) -> None:
        """Adds a device's process list."""
        if not listed.outdated and listed.uuid in self.tracks:
            self.tracks[listed.uuid].add_processes(listed.time_ns, listed.processes)

    def add_gap(self, time_ns: int, uuids: Collection[str]) -> None:
        """Notes that these devices gave no sample from that time on."""
        tracks = [self.tracks[uuid] for uuid in uuids if uuid in self.tracks]
        if not tracks and self._early_gap_ns is None:
            self._early_gap_ns = time_ns
        for track in tracks:
            track.add_gap(time_ns)

    def add_frameworks(self, names: Collection[str]) -> None:
        """Records the frameworks that the job has loaded on every device, since they may use any device."""
        for track in self.tracks.values():
            track.add_frameworks(names)

    def add_counters(self, counters: Counters, uuid: str | None) -> None:
        """Records a test's counters for a device. `uuid` is None if they match none of the run's devices."""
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
        """Closes every device's track for this run."""
        for uuid in list(self.tracks):
            self._close_track(uuid, end_ns)

    def _open_listed_track(self, device: Device, listing: Devices) -> None:
        track = self._open_track(device)
        if listing.vendor in self.narrowed_by:
            self._joined_ns[device.uuid] = listing.time_ns
        elif self._early_gap_ns is not None:
            track.add_gap(self._early_gap_ns)

    def _open_track(self, device: Device) -> DeviceTrack:
        track = self._track_of(device)
        track.open(self._interval_ns, self._offset_ns)
        self.tracks[device.uuid] = track
        self.by_uuid[device.uuid] = track.device
        return track

    def _close_track(self, uuid: str, time_ns: int) -> None:
        self._tracked_uuids = ()
        expected_from_ns = self._joined_ns.pop(uuid, self._expected_from_ns)
        self.tracks.pop(uuid).close(expected_from_ns, time_ns)

    def _shows_work_outside_mask(self, counters: Counters) -> bool:
        """Whether counters that match none of the run's devices prove work on a device outside the mask."""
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
