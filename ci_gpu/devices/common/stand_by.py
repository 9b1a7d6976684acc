"""Stand-bys: a vendor's less preferred sources, which supply the metrics that the active source lacks."""

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence

from ci_gpu.devices.common.quantities import is_past_limit
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import MetricValues, Source
from ci_gpu.model.devices import Device
from ci_gpu.model.metrics import Reading

MetricsByDevice = dict[str, MetricValues]  # keyed by the active source's UUID for the device

_MARGIN_S = 0.1  # the margin by which a scheduled run should finish before the next tick


class StandBy(ABC):
    """A source that fills in missing metrics.

    The source is opened on first use. After a failure it returns no metrics, and never raises.
    """

    is_costly: bool  # True if a read runs a tool

    def __init__(self, name: str, source: Source, devices: Sequence[Device]) -> None:
        self.name = name
        self._source = source
        self._devices = devices
        self._counterparts: dict[str, Device] | None = None  # this source's devices, by the job's UUIDs
        self._has_failed = False

    @abstractmethod
    def read(self, uuids: Collection[str], wait_s: float) -> MetricsByDevice | None:
        """Returns these devices' metrics, or None while there is no new answer."""

    def forget(self) -> None:  # noqa: B027 - only a tool has an answer in hand
        """Discards any saved answer. A tick that needs no answer calls this, so that none goes stale."""

    def close(self) -> None:
        """Closes the source, ignoring any error."""
        with contextlib.suppress(Exception):
            self._source.close()

    def _ask(self, uuids: Collection[str]) -> MetricsByDevice | None:
        """Reads the devices, opening the source if need be. After a failure, every answer is empty."""
        if not self._has_failed:
            try:
                if self._counterparts is None:
                    self._counterparts = _match_devices(self._devices, self._source.discover())
                return self._read_counterparts(uuids, self._counterparts)
            except Exception:  # whatever a vendor's code raises
                self._has_failed = True
        return {uuid: {} for uuid in uuids}

    def _read_counterparts(
        self, uuids: Collection[str], counterparts: Mapping[str, Device]
    ) -> MetricsByDevice | None:
        """Reads this source's matching device for each UUID. A device with no match gets no metrics."""
        answer: MetricsByDevice = {uuid: {} for uuid in uuids if uuid not in counterparts}
        job_uuids = {counterparts[uuid].uuid: uuid for uuid in uuids if uuid in counterparts}
        if job_uuids:
            for reading in self._source.read([counterparts[uuid] for uuid in job_uuids.values()]):
                uuid = job_uuids[reading.uuid]
                answer[uuid] = self._all_metrics(counterparts[uuid], reading)
        return answer or None

    def _all_metrics(self, device: Device, reading: Reading) -> MetricValues:
        metrics = reading._asdict()
        for sensor in self._source.sensors(device):
            sensor(metrics)
        # Check the power here, because the active source may not know the card's limit.
        power_w = metrics["power_w"]
        if power_w is not None and is_past_limit(power_w, device.inventory):
            metrics["power_w"] = None
        return metrics


class FileStandBy(StandBy):
    """A stand-by that reads files, which is quick enough to do within the tick."""

    is_costly = False

    def read(self, uuids: Collection[str], wait_s: float) -> MetricsByDevice | None:
        """Reads the files at once."""
        return self._ask(uuids)


class ToolStandBy(StandBy):
    """A stand-by that runs a tool on a thread, so that a slow or hung tool never delays a sample.

    The tool runs only for as long as ticks keep requesting its metrics.
    """

    is_costly = True

    def __init__(self, name: str, source: Source, devices: Sequence[Device]) -> None:
        super().__init__(name, source, devices)
        self._answer: MetricsByDevice | None = None
        self._run: threading.Thread | None = None
        self._duration_s = 0.0
        self._is_closed = threading.Event()

    def read(self, uuids: Collection[str], wait_s: float) -> MetricsByDevice | None:
        """Returns the latest run's answer. Each answer is returned only once.

        If `wait_s` is 0, this also schedules the next run, timed to finish just before the next tick.
        """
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
            pause_s = self._source.host.interval_s - 2 * self._duration_s - _MARGIN_S
            self._start(uuids, pause_s if answer else 0)
        return answer

    def forget(self) -> None:
        """Discards the answer of a finished run."""
        if not self._is_running():
            self._answer = None
            self._run = None

    def close(self) -> None:
        """Closes the source. If the thread is still using the source, the thread closes it later."""
        self._is_closed.set()
        if not self._is_running():
            super().close()

    def _is_running(self) -> bool:
        return self._run is not None and self._run.is_alive()

    def _start(self, uuids: Collection[str], pause_s: float) -> None:
        self._run = threading.Thread(target=self._ask_after, args=(tuple(uuids), pause_s), daemon=True)
        self._run.start()

    def _ask_after(self, uuids: Collection[str], pause_s: float) -> None:
        """Runs on the thread: pauses, asks the tool, and closes the source if it is no longer wanted."""
        if not self._is_closed.wait(max(0, pause_s)):
            start_s = time.monotonic()
            self._answer = self._ask(uuids)
            self._duration_s = time.monotonic() - start_s
        if self._is_closed.is_set() or self._has_failed:
            super().close()


def make_stand_bys(
    sources: Mapping[str, Callable[[Host], Source]], devices: Sequence[Device], host: Host
) -> list[StandBy]:
    """Wraps each source whose `fills_in` is set in a stand-by for the job's devices."""
    # This host has no callbacks. A stand-by's warnings would be about devices and masks, which the active
    # source has already handled.
    quiet_host = Host(
        host.environ,
        host.clock,
        host.lock_budget,
        host.sysroot,
        host.interval_s,
        ignore_masks=True,
        container=host.container,
    )
    made: list[StandBy] = []
    for name, make_source in sources.items():
        if not getattr(make_source, "fills_in", False):  # it may be a plain function
            continue
        if getattr(make_source, "reads_all_at_once", False):
            made.append(ToolStandBy(name, make_source(quiet_host), devices))
        else:
            source = make_source(quiet_host._replace(on_call=host.on_call))
            made.append(FileStandBy(name, source, devices))
    return made


def _match_devices(devices: Sequence[Device], others: Sequence[Device]) -> dict[str, Device]:
    """Maps the UUID of each of the job's devices to the same device in another source's list."""
    counterparts = {}
    for device in devices:
        same = _same_device(device, others)
        if len(same) == 1:
            counterparts[device.uuid] = same[0]
    return counterparts


def _same_device(device: Device, others: Sequence[Device]) -> list[Device]:
    """Matches by UUID, or else by PCI address. Indexes are not used, as they can differ between sources."""
    if by_uuid := [other for other in others if other.uuid == device.uuid]:
        return by_uuid
    if device.parent_uuid or "pci_address" not in device.inventory:
        return []
    whole_devices = [other for other in others if not other.parent_uuid]
    return [other for other in whole_devices if _pci_location(other) == _pci_location(device)]


def _pci_location(device: Device) -> tuple[str | None, int | None]:
    return device.inventory.get("pci_address"), device.inventory.get("chip_index")
