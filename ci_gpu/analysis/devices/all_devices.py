"""The devices of all of a recording's runs."""

from collections.abc import Mapping
from functools import partial

from ci_gpu.analysis.devices.owners import DeviceOwners
from ci_gpu.analysis.devices.run_devices import RunDevices
from ci_gpu.analysis.devices.track import DeviceTrack
from ci_gpu.analysis.figures import none_if_empty
from ci_gpu.analysis.observations import DeviceObservations
from ci_gpu.model.devices import Device
from ci_gpu.model.meters import UtilizationMeter, known
from ci_gpu.model.records import RunStart
from ci_gpu.report.types import DeviceReport, LeftOutDevice, OutsideDevice


class AllDevices:
    """Keeps a DeviceTrack for each device on each host, across all runs.

    `left_out` maps each host to the UUIDs of the neighbours' devices, whose records are skipped.
    """

    def __init__(self, left_out: Mapping[str, frozenset[str]], *, timelines: bool, series: bool) -> None:
        self.utilization = UtilizationMeter()  # of all devices together
        self.has_unwatched_mask = False  # some run had a device mask, but did not check for work outside it
        self._left_out = left_out
        self._keeps_timelines = timelines
        self._keeps_series = series
        self._tracks: dict[tuple[str, str], DeviceTrack] = {}  # by host and the UUID in the records
        self._owners: dict[str, DeviceOwners] = {}  # by host
        self._outside_mask: dict[str, OutsideDevice] = {}  # by UUID
        self._narrowings: dict[str | None, None] = {}  # an ordered set of the runs' `narrowed_by` values

    @property
    def narrowed_by(self) -> str | None:
        """Names what selected the job's devices, such as a mask.

        It is None if some devices were sampled without being selected.
        """
        if not self._narrowings or None in self._narrowings:
            return None
        return ", ".join(known(self._narrowings))

    def owners_on(self, host: str) -> DeviceOwners:
        """The DeviceOwners of a host, created on first use."""
        return self._owners.setdefault(host, DeviceOwners())

    def begin_run(self, run: RunStart, offset_ns: int) -> RunDevices:
        """Starts tracking a run's devices. Adding `offset_ns` converts its Unix times to Report time."""
        return RunDevices(run, offset_ns, partial(self._track_of, run.job.host), self._outside_mask)

    def end_run(self, devices: RunDevices, end_ns: int) -> None:
        """Ends a run at that Unix time."""
        devices.close(end_ns)
        self._narrowings |= dict.fromkeys(devices.narrowed_by.values())
        self.has_unwatched_mask |= devices.has_unwatched_mask

    def neighbours_uuids(self) -> dict[str, frozenset[str]]:
        """The devices that have turned out to be neighbours', by host."""
        return {host: owners.neighbours for host, owners in self._owners.items() if owners.neighbours}

    def doubtful_uuids(self) -> set[str]:
        """The UUIDs of devices whose figures so far may include a neighbour's use. Valid during a run too."""
        doubtful = set()
        for (host, uuid), track in self._tracks.items():
            if self._owners[host].is_in_doubt(uuid) and track.was_used():
                doubtful.add(track.device.uuid)
        return doubtful

    def reports(self, duration_ns: int) -> tuple[DeviceReport, ...]:
        """Each device's totals, once the runs have ended."""
        return tuple(
            track.report(duration_ns, owner_is_unknown=self._owners[host].is_in_doubt(uuid))
            for (host, uuid), track in self._tracks.items()
        )

    def observations(self) -> dict[str, DeviceObservations]:
        """The evidence about each device, by the UUID in its report."""
        observations = {}
        for (host, uuid), track in self._tracks.items():
            owners = self._owners[host]
            observations[track.device.uuid] = track.observations()._replace(
                is_used_by_job=uuid in owners.used_by_job,
                has_only_known_owners=owners.has_only_known_owners(uuid),
            )
        return observations

    def left_out_devices(self) -> tuple[LeftOutDevice, ...]:
        """The neighbours' devices that were sampled, but excluded from the Report."""
        left_out = []
        for host, owners in self._owners.items():
            for uuid, device in owners.devices.items():
                if uuid not in self._left_out.get(host, ()):
                    continue
                faults = owners.hardware_faults[uuid]
                left_out.append(LeftOutDevice(uuid, device.index, device.name, none_if_empty(host), faults))
        return tuple(left_out)

    def devices_outside_mask(self) -> tuple[OutsideDevice, ...]:
        """The devices that the job used outside its mask, and that no run sampled."""
        # A command that was given its own devices is sampled in a separate run, so exclude those devices.
        sampled_uuids = {uuid for _, uuid in self._tracks}
        return tuple(device for device in self._outside_mask.values() if device.uuid not in sampled_uuids)

    def _track_of(self, host: str, device: Device) -> DeviceTrack:
        key = (host, device.uuid)
        if key not in self._tracks:
            # A UUID that was made from a bus address can repeat on another host.
            if any(uuid == device.uuid for _, uuid in self._tracks):
                device = device._replace(uuid=f"{device.uuid}@{host}")
            self._tracks[key] = DeviceTrack(
                device, host, timeline=self._keeps_timelines, series=self._keeps_series
            )
        return self._tracks[key]
