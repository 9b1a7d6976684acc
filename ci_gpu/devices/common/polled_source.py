"""The base class of the sources that run a tool anew for each tick."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ci_gpu.devices.common.quantities import plausible
from ci_gpu.devices.common.rows import DeviceRow, as_devices
from ci_gpu.devices.common.tool_source import ToolForm, ToolSource
from ci_gpu.devices.common.tools import ToolCall, short_waits_s, tick_wait_s
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import DevicesChanged, SourceError
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings import timeouts

_FRESH_NS = NS_PER_S // 2
_HEALTH_WAIT_S = 0.05


class _PolledRows(NamedTuple):
    """One run's rows, and the times between which the tool read them."""

    rows: dict[int, DeviceRow]  # by number
    start_ns: int
    end_ns: int


class PolledSource(ToolSource):
    """A source that runs its tool once for each tick.

    A slow run goes on in the background, and the ticks that it misses are gaps.
    """

    health_interval_s = 0.0  # it comes with each answer

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._call: ToolCall | None = None
        self._call_start_ns = 0
        self._latest = _PolledRows({}, 0, 0)
        self._has_unused_rows = False
        self.rows: dict[int, DeviceRow] = {}  # those of this tick, by number

    def describe(self, rows: list[DeviceRow]) -> list[Device]:
        """Returns the devices among the rows that this process may use.

        A row's number is its device's index.
        """
        return as_devices(rows, self.vendor, self.tool)

    def discover(self) -> list[Device]:
        """Runs the tool, settles on the form that it understands, and keeps the rows for the first tick."""
        self._call_start_ns = self.host.clock.now_ns()
        self._form, rows = self.first_answer()
        self._command = self.command(self._form.arguments)
        self._identities = {row.identity for row in rows}
        self._keep(rows)
        return self.describe(rows)

    def with_inventory_of(self, form: ToolForm, rows: list[DeviceRow]) -> list[DeviceRow]:
        """Adds to the rows the inventory that only another of the tool's forms gives."""
        if form == self._form:
            return rows
        try:
            other_rows = self.parse(form, self.run(form.arguments))
        except SourceError:
            return rows
        known = {row.number: row.inventory for row in other_rows}
        return [row._replace(inventory=known.get(row.number, Inventory()) | row.inventory) for row in rows]

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the inventory, and gives the row's warnings here, since only the job's devices get here."""
        if row := self._latest.rows.get(device.index):
            for warning in row.warnings:
                self.host.warn(f"{self.tool} {warning}")
        yield from super().inventory(device)

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Reads the devices from a run that no tick has used. Returns nothing if none ends in time."""
        self._await_answer()
        self.rows = self._latest.rows if self._has_unused_rows else {}
        self._has_unused_rows = False
        readings = []
        for device in devices:
            if row := self.rows.get(device.index):
                reading = self.reading_of(device, row)
                readings.append(
                    reading._replace(read_start_ns=self._latest.start_ns, read_end_ns=self._latest.end_ns)
                )
        return readings

    def reading_of(self, device: Device, row: DeviceRow) -> Reading:
        """Returns the plausible figures in a device's row."""
        return plausible(row.reading._replace(uuid=device.uuid))

    def _await_answer(self) -> None:
        """Runs the tool and waits for it, unless fresh rows are in hand.

        A run that ended after its own tick is used only if no newer one ends in time.
        """
        if self._has_unused_rows and self.host.clock.now_ns() - self._latest.end_ns < _FRESH_NS:
            return
        self._has_unused_rows = False
        if self._call:
            self._collect(0)
        self._start_call()
        for wait_s in short_waits_s(self.host, tick_wait_s(self.host)):
            if self._collect(wait_s):
                break

    def _start_call(self) -> None:
        """Starts a run unless one is under way. A run that has hung is ended and replaced."""
        now_ns = self.host.clock.now_ns()
        if self._call and now_ns - self._call_start_ns > timeouts.TOOL_S * NS_PER_S:
            self.is_slow = False
            self._call.close()
            if self._call.status is None:
                return  # stuck in the driver, where another would only join it
            self._call = None
            self.host.warn(f"{self.tool} did not answer within {timeouts.TOOL_S:g} s")
        if not self._call:
            self._call = ToolCall(self._command, self.environ)
            self._call_start_ns = now_ns

    def _collect(self, wait_s: float) -> bool:
        """Waits for the run that is under way and keeps its rows. Returns whether it has ended."""
        output = self._call.wait(wait_s) if self._call else None
        if output is None:
            return False
        self._call = None
        rows = self.parse(self._form, output)
        if not self._identities.issuperset(row.identity for row in rows):
            raise DevicesChanged
        self._keep(rows)
        return True

    def _keep(self, rows: list[DeviceRow]) -> None:
        now_ns = self.host.clock.now_ns()
        self._latest = _PolledRows({row.number: row for row in rows}, self._call_start_ns, now_ns)
        self._has_unused_rows = True
        self.is_slow = now_ns - self._call_start_ns > tick_wait_s(self.host) * NS_PER_S

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """Returns the processes in this tick's row, which cost no further run."""
        return self.rows[device.index].processes if device.index in self.rows else None

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        """Yields the health in the latest row. At the job's end it goes on until a run is new enough."""
        while True:
            row = self._latest.rows.get(device.index)
            if row is None or not row.has_health:
                return
            yield Health(device.uuid, row.uncorrected_errors, alarm=row.alarm)
            is_new_enough = self._latest.start_ns >= not_before_ns
            if is_new_enough or not self.host.is_ending():
                return
            self._start_call()
            self._collect(_HEALTH_WAIT_S)

    def close(self) -> None:
        """Ends a run that is still under way."""
        if self._call:
            self._call.close()
