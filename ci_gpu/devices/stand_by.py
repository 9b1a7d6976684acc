"""A vendor's later source, kept for the metrics that the source in use lacks."""

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence

from ci_gpu.devices.common.quantities import is_past_limit
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import MetricValues, Source
from ci_gpu.model.devices import Device

Answer = dict[str, MetricValues]  # by the UUID that the source in use gives the device

_SPARE_S = 0.1


class StandBy(ABC):
    """It is opened when it is first asked. Once it has failed it gives nothing, and harms nothing."""

    is_costly: bool

    def __init__(self, name: str, source: Source, devices: Sequence[Device]) -> None:
        self.name = name
        self._source = source
        self._devices = devices
        self._twins: dict[str, Device] | None = None  # its own device for each of the job's
        self._has_failed = False

    @abstractmethod
    def read(self, uuids: Collection[str], wait_s: float) -> Answer | None:
        """None while there is no new answer."""

    def forget(self) -> None:  # noqa: B027 - only a tool has an answer in hand
        """For a tick that does not need it. An answer is stale by the next."""

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._source.close()

    def _ask(self, uuids: Collection[str]) -> Answer | None:
        if self._has_failed:
            return {uuid: {} for uuid in uuids}
        try:
            if self._twins is None:
                self._twins = _twins(self._devices, self._source.discover())
            return self._read_twins({uuid: self._twins.get(uuid) for uuid in uuids})
        except Exception:  # whatever a vendor's code raises
            self._has_failed = True
            return {uuid: {} for uuid in uuids}

    def _read_twins(self, twins: dict[str, Device | None]) -> Answer | None:
        answer: Answer = {uuid: {} for uuid, twin in twins.items() if twin is None}
        found = {twin.uuid: (uuid, twin) for uuid, twin in twins.items() if twin}
        for reading in self._source.read([twin for _, twin in found.values()]) if found else ():
            uuid, twin = found[reading.uuid]
            answer[uuid] = reading._asdict()
            for sensor in self._source.sensors(twin):
                sensor(answer[uuid])
            if is_past_limit(answer[uuid]["power_w"] or 0, twin.inventory):  # the source in use may know none
                answer[uuid]["power_w"] = None
        return answer or None


class FileStandBy(StandBy):
    """Files are read within the tick."""

    is_costly = False

    def read(self, uuids: Collection[str], wait_s: float) -> Answer | None:
        return self._ask(uuids)


class ToolStandBy(StandBy):
    """A tool runs on a thread, so that a slow or hung one never delays a sample. It runs only if asked."""

    is_costly = True

    def __init__(self, name: str, source: Source, devices: Sequence[Device]) -> None:
        super().__init__(name, source, devices)
        self._answer: Answer | None = None
        self._run: threading.Thread | None = None
        self._duration_s = 0.0
        self._is_closed = threading.Event()

    def read(self, uuids: Collection[str], wait_s: float) -> Answer | None:
        """Each run is timed to end just before the next tick, and its answer is used once."""
        if wait_s and self._run is None:
            self._start(uuids, 0)
        if self._run:
            self._run.join(wait_s)
            if self._run.is_alive():
                return None
        answer = self._answer
        self._answer = None
        self._run = None
        if not wait_s:
            pause_s = self._source.host.interval_s - 2 * self._duration_s - _SPARE_S
            self._start(uuids, pause_s if answer else 0)
        return answer

    def forget(self) -> None:
        if self._run and not self._run.is_alive():
            self._answer = self._run = None

    def close(self) -> None:
        self._is_closed.set()
        if not (self._run and self._run.is_alive()):
            super().close()

    def _start(self, uuids: Collection[str], pause_s: float) -> None:
        self._run = threading.Thread(target=self._ask_after, args=(tuple(uuids), pause_s), daemon=True)
        self._run.start()

    def _ask_after(self, uuids: Collection[str], pause_s: float) -> None:
        if not self._is_closed.wait(max(0, pause_s)):
            start_s = time.monotonic()
            self._answer = self._ask(uuids)
            self._duration_s = time.monotonic() - start_s
        if self._is_closed.is_set() or self._has_failed:
            super().close()


def stand_bys(
    sources: Mapping[str, Callable[[Host], Source]], devices: Sequence[Device], host: Host
) -> list[StandBy]:
    """What they warn of concerns devices and masks, which the source in use has settled."""
    apart = Host(host.environ, host.clock, host.lock_budget, host.sysroot, host.interval_s)._replace(
        ignore_masks=True, container=host.container
    )
    return [
        ToolStandBy(name, kind(apart), devices)
        if kind.reads_all_at_once
        else FileStandBy(name, kind(apart._replace(on_call=host.on_call)), devices)
        for name, kind in sources.items()
        if isinstance(kind, type) and issubclass(kind, Source) and kind.fills_in
    ]


def _twins(devices: Sequence[Device], others: Sequence[Device]) -> dict[str, Device]:
    """By UUID, or else by place on the bus. Two sources' numbers prove nothing."""
    twins = {}
    for device in devices:
        same = [other for other in others if other.uuid == device.uuid]
        if not same and "pci_address" in device.inventory and not device.parent_uuid:
            same = [other for other in others if _place(other) == _place(device) and not other.parent_uuid]
        if len(same) == 1:
            twins[device.uuid] = same[0]
    return twins


def _place(device: Device) -> tuple[str | None, int | None]:
    return device.inventory.get("pci_address"), device.inventory.get("chip_index")
