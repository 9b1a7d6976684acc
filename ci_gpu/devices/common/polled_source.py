"""The sources that run a tool anew for each tick."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ci_gpu.devices.common.quantities import plausible
from ci_gpu.devices.common.rows import Row, as_devices
from ci_gpu.devices.common.tool_source import Form, ToolSource
from ci_gpu.devices.common.tools import Call, short_waits_s, tick_wait_s
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import DevicesChanged, SourceError
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings import timeouts

_FRESH_NS = NS_PER_S // 2
_HEALTH_WAIT_S = 0.05


class _Answer(NamedTuple):
    """One run's rows, and the times between which the tool read them."""

    rows: dict[int, Row]  # by number
    start_ns: int
    end_ns: int


class PolledSource(ToolSource):
    """A slow run goes on in the background, and the ticks that it misses are gaps."""

    health_interval_s = 0.0  # it comes with each answer

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._call: Call | None = None
        self._call_start_ns = 0
        self._latest = _Answer({}, 0, 0)
        self._is_unused = False
        self.rows: dict[int, Row] = {}  # those of this tick, by number

    def describe(self, rows: list[Row]) -> list[Device]:
        """The devices among the rows that this process may use, each with its row's number as its index."""
        return as_devices(rows, self.vendor, self.tool)

    def discover(self) -> list[Device]:
        self._call_start_ns = self.host.clock.now_ns()
        self._form, rows = self.first_answer()
        self._command = self.command(self._form.arguments)
        self._identities = {row.identity for row in rows}
        self._keep(rows)
        return self.describe(rows)

    def with_inventory_of(self, form: Form, rows: list[Row]) -> list[Row]:
        """Adds what only another of the tool's forms says of each device."""
        try:
            others = [] if form == self._form else self.parse(form, self.run(form.arguments))
        except SourceError:
            others = []
        known = {row.number: row.inventory for row in others}
        return [row._replace(inventory=known.get(row.number, Inventory()) | row.inventory) for row in rows]

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Only the job's devices are asked for it, so their warnings are given here."""
        for warning in self._latest.rows.get(device.index, Row(0)).warnings:
            self.host.warn(f"{self.tool} {warning}")
        yield from super().inventory(device)

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        self._await_answer()
        self.rows, start_ns, end_ns = self._latest if self._is_unused else ({}, 0, 0)
        self._is_unused = False
        return [
            self.reading_of(device, row)._replace(read_start_ns=start_ns, read_end_ns=end_ns)
            for device in devices
            if (row := self.rows.get(device.index))
        ]

    def reading_of(self, device: Device, row: Row) -> Reading:
        return plausible(row.reading._replace(uuid=device.uuid))

    def _await_answer(self) -> None:
        """One that came after its own tick serves only if no newer comes in time."""
        if self._is_unused and self.host.clock.now_ns() - self._latest.end_ns < _FRESH_NS:
            return
        self._is_unused = False
        if self._call:
            self._collect(0)
        self._start_call()
        for wait_s in short_waits_s(self.host, tick_wait_s(self.host)):
            if self._collect(wait_s):
                break

    def _start_call(self) -> None:
        now_ns = self.host.clock.now_ns()
        if self._call and now_ns - self._call_start_ns > timeouts.TOOL_S * NS_PER_S:
            self.is_slow = False
            self._call.close()
            if self._call.status is None:
                return  # stuck in the driver, where another would only join it
            self._call = None
            self.host.warn(f"{self.tool} did not answer within {timeouts.TOOL_S:g} s")
        if not self._call:
            self._call = Call(self._command, self.environ)
            self._call_start_ns = now_ns

    def _collect(self, wait_s: float) -> bool:
        output = self._call.wait(wait_s) if self._call else None
        if output is None:
            return False
        self._call = None
        rows = self.parse(self._form, output)
        if not self._identities.issuperset(row.identity for row in rows):
            raise DevicesChanged
        self._keep(rows)
        return True

    def _keep(self, rows: list[Row]) -> None:
        now_ns = self.host.clock.now_ns()
        self._latest = _Answer({row.number: row for row in rows}, self._call_start_ns, now_ns)
        self._is_unused = True
        self.is_slow = now_ns - self._call_start_ns > tick_wait_s(self.host) * NS_PER_S

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        return self.rows[device.index].processes if device.index in self.rows else None

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        while (row := self._latest.rows.get(device.index)) and row.has_health:
            yield Health(device.uuid, row.uncorrected_errors, alarm=row.alarm)
            if self._latest.start_ns >= not_before_ns or not self.host.is_ending():
                return
            self._start_call()
            self._collect(_HEALTH_WAIT_S)

    def close(self) -> None:
        if self._call:
            self._call.close()
