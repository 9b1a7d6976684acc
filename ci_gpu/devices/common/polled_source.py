"""The base class of the sources that run a tool once for each tick."""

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

_FRESH_NS = NS_PER_S // 2  # unused rows younger than this are used without a new run
_HEALTH_WAIT_S = 0.05


class _PolledRows(NamedTuple):
    """The rows from one run of the tool, and the time range in which the tool read them."""

    rows: dict[int, DeviceRow]  # by device number
    start_ns: int
    end_ns: int


class PolledSource(ToolSource):
    """A source that runs its tool once for each tick.

    A slow run continues in the background, and the ticks that it misses become gaps.
    """

    health_interval_s = 0.0  # health comes with every run at no extra cost

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._call: ToolCall | None = None  # the run in progress
        self._call_start_ns = 0
        self._latest = _PolledRows({}, 0, 0)
        self._has_unused_rows = False
        self.rows: dict[int, DeviceRow] = {}  # the current tick's rows, by device number

    def describe(self, rows: list[DeviceRow]) -> list[Device]:
        """Converts the rows into the devices that this process may use.

        Each row's `number` becomes its device's `index`.
        """
        return as_devices(rows, self.vendor, self.tool)

    def discover(self) -> list[Device]:
        """Runs the tool, chooses a form that works, and saves the rows for the first tick."""
        self._call_start_ns = self.host.clock.now_ns()
        self._form, rows = self.first_working_form()
        self._command = self.command(self._form.arguments)
        self._identities = {row.identity for row in rows}
        self._keep(rows)
        return self.describe(rows)

    def with_inventory_of(self, form: ToolForm, rows: list[DeviceRow]) -> list[DeviceRow]:
        """Runs the tool in another form, and adds the inventory from that output to the rows."""
        if form == self._form:
            return rows
        try:
            other_rows = self.parse(form, self.run(form.arguments))
        except SourceError:
            return rows
        known = {row.number: row.inventory for row in other_rows}
        return [row._replace(inventory=known.get(row.number, Inventory()) | row.inventory) for row in rows]

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the inventory, and emits the warnings from the device's row.

        The warnings are emitted here because this method is called only for the job's devices.
        """
        if row := self._latest.rows.get(device.index):
            for warning in row.warnings:
                self.host.warn(f"{self.tool} {warning}")
        yield from super().inventory(device)

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Reads the devices from a run that no earlier tick used. Returns [] if no run ends in time."""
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
        """Runs the tool and waits for it, unless fresh unused rows are available.

        A run that finished too late for its own tick is used only if no newer run finishes in time.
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
        """Starts a run unless one is in progress. A hung run is killed and replaced."""
        now_ns = self.host.clock.now_ns()
        if self._call and now_ns - self._call_start_ns > timeouts.TOOL_S * NS_PER_S:
            self.is_slow = False
            self._call.close()
            if self._call.status is None:
                return  # the run is stuck in the driver, and a new run would get stuck too
            self._call = None
            self.host.warn(f"{self.tool} did not answer within {timeouts.TOOL_S:g} s")
        if not self._call:
            self._call = ToolCall(self._command, self.environ)
            self._call_start_ns = now_ns

    def _collect(self, wait_s: float) -> bool:
        """Waits for the current run and saves its rows. Returns whether the run has finished."""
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
        """Returns the processes from this tick's row, without running the tool again."""
        return self.rows[device.index].processes if device.index in self.rows else None

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        """Yields the health from the latest row.

        When the job is ending, it reruns the tool until it has a run that started at `not_before_ns` or
        later.
        """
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
        """Kills the run in progress, if there is one."""
        if self._call:
            self._call.close()
