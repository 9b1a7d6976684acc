"""Publishes the data that test processes need for packing: the devices' memory and the tests' history."""

import contextlib
import json
import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence

from ci_gpu.baseline.history import Shard
from ci_gpu.baseline.identity import kind_of
from ci_gpu.baseline.storage.file import MissingBaseline, read_baseline
from ci_gpu.model.devices import Device
from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.records import Devices, MemoryReads, Processes, Record, RunStart, Sample
from ci_gpu.model.units import NS_PER_S
from ci_gpu.packing import feed
from ci_gpu.packing.feed import PublishedDevice, Readings
from ci_gpu.packing.ledger import LEDGER, LOCKS
from ci_gpu.packing.outside.history import expected_tests, suite_spreads_itself
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES, is_exclusive
from ci_gpu.system.clock import Clock, steady_ns

# If a reading is overdue by more than this, the sampler is assumed to be dead or paused.
_READING_GRACE_NS = 5 * NS_PER_S
_FIRST_READING_TIMEOUT_NS = 30 * NS_PER_S
_ASCENDING_ONLY_MASKS = ("ASCEND_RT_VISIBLE_DEVICES",)  # these masks must list devices in ascending order


class Publisher:
    """Keeps packing's folder up to date with the sampler's records.

    The files are accessible to any user, because the inbox's own permissions control who can reach them.
    """

    def __init__(
        self,
        folder: str,
        run: RunStart,
        baseline: str | None,
        environ: Mapping[str, str],
        clock: Clock,
        warn: Warn,
    ) -> None:
        """Creates the folder, with empty bookings and no readings. Raises OSError if that fails."""
        self._run = run
        self._baseline = baseline
        self._environ = environ
        self._warn = warn
        self._offset_ns = clock.from_steady_ns(0)  # a record's time minus this is the time since boot
        self._selections: dict[str, Devices] = {}  # by vendor
        self._states: dict[str, PublishedDevice] = {}  # by UUID
        # A process list is recorded before the memory reading that it belongs to, so it waits here, by UUID.
        self._pending_process_lists: dict[str, Processes] = {}
        self._readings = Readings()
        self._kind = ""  # the kind of the job's devices, as the baseline names it
        self._history_lock = threading.Lock()
        os.mkdir(folder)
        self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        os.fchmod(self._folder, 0o755)
        self._write(feed.READINGS, json.dumps(Readings(steady_ns() + _FIRST_READING_TIMEOUT_NS)).encode())
        self._write(LOCKS, b"", 0o666)
        self._write(LEDGER, b"{}", 0o666)

    def notice(self, record: Record) -> None:
        """Updates the published files with a record that the sampler has just made."""
        if type(record) is Devices:
            self._select(record)
        elif type(record) is Processes:
            self._pending_process_lists[record.uuid] = record
        elif type(record) is MemoryReads:
            latest_ns = max((record.time_ns, *record.repeats_ns))
            for uuid, used_bytes in record.used_bytes.items():
                self._apply_reading(uuid, used_bytes, latest_ns)
            self._publish_readings()
        elif type(record) is Sample:
            self._apply_sample(record)
            self._publish_readings()
            self._publish_history_if_kind_changed()

    def close(self) -> None:
        """Removes the readings and the history, so that any remaining tests run serially.

        If the job has no device, tests have no reason to wait, so the ledger is removed too.
        """
        names = [feed.READINGS, feed.HISTORY]
        if not self._states:
            names.append(LEDGER)
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=self._folder)

    def _devices(self) -> list[Device]:
        return [device for selection in self._selections.values() for device in selection.devices]

    def _select(self, selection: Devices) -> None:
        """Stores one vendor's list of the job's devices, and works out how a mask refers to each device."""
        self._selections[selection.vendor] = selection
        devices = self._devices()
        variable = next((device.mask_variable for device in devices if device.mask_variable), "")
        mask = self._environ.get(variable)
        job_mask_entries = mask.split(",") if mask else []
        states = {}
        for position, device in enumerate(devices):
            entries = _mask_entries(device)
            if len(job_mask_entries) == len(devices):
                entries.insert(0, job_mask_entries[position].strip())
            state = self._states.get(device.uuid, PublishedDevice(device.uuid, ()))
            states[device.uuid] = state._replace(mask_entries=entries, is_exclusive=is_exclusive(device))
        self._states = states
        can_rotate = _can_rotate(devices, variable, selection.narrowed_by)
        self._readings = Readings(mask_variable=variable, mask=mask, can_rotate=can_rotate)

    def _apply_sample(self, sample: Sample) -> None:
        for reading in sample.readings:
            used_bytes = reading.memory_used_bytes
            if used_bytes is None:
                continue
            capacity_bytes = reading.memory_total_bytes
            if reading.memory_free_bytes is not None:  # the total may include what the driver reserves
                capacity_bytes = used_bytes + reading.memory_free_bytes
            self._apply_reading(reading.uuid, used_bytes, sample.time_ns, capacity_bytes)

    def _apply_reading(
        self, uuid: str, used_bytes: int, time_ns: int, capacity_bytes: int | None = None
    ) -> None:
        state = self._states.get(uuid)
        if state is None:
            return
        if capacity_bytes:
            state = state._replace(capacity_bytes=capacity_bytes)
        read_ns = time_ns - self._offset_ns
        if read_ns >= state.read_ns:
            state = state._replace(used_bytes=used_bytes, read_ns=read_ns)
        if uuid in self._pending_process_lists and time_ns >= self._pending_process_lists[uuid].time_ns:
            state = state._replace(holders=_holders(self._pending_process_lists.pop(uuid), used_bytes))
        self._states[uuid] = state

    def _publish_readings(self) -> None:
        expires_ns = steady_ns() + 2 * self._run.interval_ns + _READING_GRACE_NS
        readings = self._readings._replace(expires_ns=expires_ns, devices=[*self._states.values()])
        # If the write fails, the old readings expire, and tests then run serially.
        with contextlib.suppress(OSError):
            self._write(feed.READINGS, json.dumps(readings).encode())

    def _publish_history_if_kind_changed(self) -> None:
        """Publishes the history once the kind of the devices is known, and again if that changes."""
        devices = self._devices()
        is_simulated = self._run.simulated or any(device.source == "simulated" for device in devices)
        kind = kind_of((device.name for device in devices), is_simulated=is_simulated)
        if kind != self._kind:
            self._kind = kind
            # Use a thread, since reading a large baseline takes seconds.
            threading.Thread(target=self._publish_history, daemon=True).start()

    def _publish_history(self) -> None:
        with self._history_lock, contextlib.suppress(OSError):
            shards = self._read_shards()
            if suite_spreads_itself(shards):
                self._write(feed.SPREADS_ITSELF, b"")
            self._write(feed.HISTORY, feed.encode_history(expected_tests(shards)))

    def _read_shards(self) -> Sequence[Shard]:
        """Returns the baseline's runs of this job on this kind of device. Empty if it cannot be read."""
        if not self._baseline:
            return []
        job = self._run.job
        try:
            return read_baseline(self._baseline).shards(job.key or job.name or "", self._kind)
        except MissingBaseline:
            return []
        except UserError as error:
            self._warn(f"tests run one at a time: {error}")
            return []

    def _write(self, name: str, data: bytes, mode: int = 0o644) -> None:
        """Replaces one of the folder's files atomically, so that no reader sees a partial file."""
        draft = f"{name}.draft"
        folder = self._folder
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(draft, flags, dir_fd=folder), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


def _mask_entries(device: Device) -> list[str]:
    """Returns the names that a mask may use for a device, with the preferred name first."""
    entries = [device.mask_value or ""]
    # Prefer the index to the UUID, since much code parses NVIDIA's mask as integers.
    if device.vendor == "nvidia":
        entries.insert(0, str(device.index))
    return entries


def _can_rotate(devices: Sequence[Device], mask_variable: str, narrowed_by: str | None) -> bool:
    """Whether a process can be given these devices in another order, with no effect on its tests."""
    if mask_variable in ("", *_ASCENDING_ONLY_MASKS):
        return False
    if narrowed_by not in (None, mask_variable):  # the job can see more devices than these
        return False
    are_alike = len({(device.name, device.mask_variable) for device in devices}) == 1
    return are_alike and all(map(_is_whole_card, devices))


def _is_whole_card(device: Device) -> bool:
    """Whether a mask can name the device, and the device shares neither a card nor memory with another."""
    if device.parent_uuid or device.memory_pool:
        return False
    return bool(device.mask_value)


def _holders(listed: Processes, used_bytes: int) -> Mapping[str, int] | None:
    """Returns the memory of each process together with its descendants, keyed by `procfs.identity`.

    The result is None if the process list is missing, outdated or inconsistent with `used_bytes`.
    """
    if listed.outdated or listed.processes is None:
        return None
    listed_bytes = 0
    holders = Counter[str]()
    for process in listed.processes:
        if process.memory_bytes is not None:  # Treat a process without a size as if it were not listed.
            listed_bytes += process.memory_bytes
            holders.update(dict.fromkeys(process.lineage, process.memory_bytes))
    is_newer_than_reading = listed_bytes > used_bytes + MEMORY_NOISE_BYTES
    return None if is_newer_than_reading else holders
