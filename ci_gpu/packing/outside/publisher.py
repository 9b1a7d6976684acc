"""Publishes what the job's test processes pack by: the devices' memory, and the baseline's needs."""

import contextlib
import json
import os
import threading
from collections import Counter
from collections.abc import Mapping

from ci_gpu.baseline.file import Missing, read_baseline
from ci_gpu.baseline.identity import kind_of
from ci_gpu.model.devices import Device
from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.records import Devices, MemoryReads, Processes, Record, RunStart, Sample
from ci_gpu.model.units import NS_PER_S
from ci_gpu.packing import feed
from ci_gpu.packing.feed import DeviceState, Readings
from ci_gpu.packing.ledger import LEDGER, LOCKS
from ci_gpu.packing.outside.history import expected_tests, suite_spreads_itself
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES, is_exclusive
from ci_gpu.system.clock import Clock, steady_ns

_LATE_BY_NS = 5 * NS_PER_S  # a reading that is later than this shows that the sampler is dead or paused
_START_NS = 30 * NS_PER_S  # for the first reading
_RISING_MASKS = ("ASCEND_RT_VISIBLE_DEVICES",)  # its runtime takes no other order


class Publisher:
    """Keeps packing's folder up to date with the sampler's records.

    The files are open to any user, as the inbox's own mode says who gets to them.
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
        """Raises OSError."""
        self._run = run
        self._baseline = baseline
        self._environ = environ
        self._warn = warn
        self._offset_ns = clock.from_steady_ns(0)
        self._selections: dict[str, Devices] = {}  # by vendor
        self._states: dict[str, DeviceState] = {}
        self._next_lists: dict[str, Processes] = {}  # each comes before its reading, and repeats come between
        self._readings = Readings()
        self._kind = ""  # of the devices, as the baseline names it
        self._history_lock = threading.Lock()
        os.mkdir(folder)
        self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        os.fchmod(self._folder, 0o755)
        self._write(feed.READINGS, json.dumps(Readings(steady_ns() + _START_NS)).encode())
        self._write(LOCKS, b"", 0o666)
        self._write(LEDGER, b"{}", 0o666)

    def notice(self, record: Record) -> None:
        """Takes each record as it is made."""
        if type(record) is Devices:
            self._select(record)
        elif type(record) is Processes:
            self._next_lists[record.uuid] = record
        elif type(record) is MemoryReads:
            for uuid, used_bytes in record.used_bytes.items():
                self._read(uuid, used_bytes, max((record.time_ns, *record.repeats_ns)))
            self._publish()
        elif type(record) is Sample:
            for reading in record.readings:
                if reading.memory_used_bytes is not None:
                    used_bytes = reading.memory_used_bytes
                    free_bytes = reading.memory_free_bytes
                    total_bytes = (
                        reading.memory_total_bytes if free_bytes is None else used_bytes + free_bytes
                    )
                    self._read(reading.uuid, used_bytes, record.time_ns, total_bytes)
            self._publish()
            self._follow_kind()

    def close(self) -> None:
        """Tests that go on take turns by the ledger. With no device they have nothing to wait for."""
        names = [feed.READINGS, feed.HISTORY]
        if not self._states:
            names.append(LEDGER)
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=self._folder)

    def _devices(self) -> list[Device]:
        return [device for selection in self._selections.values() for device in selection.devices]

    def _select(self, selection: Devices) -> None:
        self._selections[selection.vendor] = selection
        devices = self._devices()
        variable = next((device.mask_variable for device in devices if device.mask_variable), "")
        mask = self._environ.get(variable)
        own_entries = [entry.strip() for entry in (mask or "").split(",")]
        states = {}
        for place, device in enumerate(devices):
            # Much code takes NVIDIA's mask for numbers, so those go before the UUIDs.
            entries = [device.mask_value or ""]
            if device.vendor == "nvidia":
                entries.insert(0, str(device.index))
            if mask and len(own_entries) == len(devices):
                entries.insert(0, own_entries[place])
            state = self._states.get(device.uuid, DeviceState(device.uuid, ()))
            states[device.uuid] = state._replace(mask_entries=entries, is_exclusive=is_exclusive(device))
        are_alike = len({(device.name, device.mask_variable) for device in devices}) == 1
        are_whole = all(d.mask_value and not (d.parent_uuid or d.memory_pool) for d in devices)
        is_all_it_sees = selection.narrowed_by in (None, variable)
        can_rotate = are_alike and are_whole and is_all_it_sees and variable not in ("", *_RISING_MASKS)
        self._states = states
        self._readings = Readings(0, (), variable, mask, can_rotate)

    def _read(self, uuid: str, used_bytes: int, time_ns: int, total_bytes: int | None = None) -> None:
        if state := self._states.get(uuid):
            state = state._replace(capacity_bytes=total_bytes or state.capacity_bytes)
            if (read_ns := time_ns - self._offset_ns) >= state.read_ns:
                state = state._replace(used_bytes=used_bytes, read_ns=read_ns)
            if uuid in self._next_lists and time_ns >= self._next_lists[uuid].time_ns:
                state = state._replace(holders=_holders(self._next_lists.pop(uuid), used_bytes))
            self._states[uuid] = state

    def _publish(self) -> None:
        expires_ns = steady_ns() + 2 * self._run.interval_ns + _LATE_BY_NS
        readings = self._readings._replace(expires_ns=expires_ns, devices=[*self._states.values()])
        with contextlib.suppress(OSError):  # the old ones expire
            self._write(feed.READINGS, json.dumps(readings).encode())

    def _follow_kind(self) -> None:
        devices = self._devices()
        is_simulated = self._run.simulated or any(device.source == "simulated" for device in devices)
        if (kind := kind_of((device.name for device in devices), is_simulated=is_simulated)) != self._kind:
            self._kind = kind
            threading.Thread(target=self._publish_history, daemon=True).start()  # a large one takes seconds

    def _publish_history(self) -> None:
        job = self._run.job
        with self._history_lock, contextlib.suppress(OSError):
            try:
                baseline = read_baseline(self._baseline) if self._baseline else None
                shards = baseline.shards(job.key or job.name or "", self._kind) if baseline else []
            except UserError as error:
                shards = []
                if not isinstance(error, Missing):
                    self._warn(f"tests run one at a time: {error}")
            if suite_spreads_itself(shards):
                self._write(feed.SPREADS_ITSELF, b"")
            self._write(feed.HISTORY, feed.encode_history(expected_tests(shards)))

    def _write(self, name: str, data: bytes, mode: int = 0o644) -> None:
        draft = f"{name}.draft"
        folder = self._folder
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(draft, flags, dir_fd=folder), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


def _holders(listed: Processes, used_bytes: int) -> Mapping[str, int] | None:
    if listed.outdated or listed.processes is None:
        return None
    if sum(process.memory_bytes or 0 for process in listed.processes) > used_bytes + MEMORY_NOISE_BYTES:
        return None  # it is of a later moment
    holders = Counter[str]()
    for process in listed.processes:
        holders.update(dict.fromkeys(process.lineage, process.memory_bytes or 0))
    return holders
