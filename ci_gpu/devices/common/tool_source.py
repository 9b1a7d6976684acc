"""The base class of the sources that run a vendor's tool."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from ci_gpu.devices.common.complaints import failure_in, is_refused_flag
from ci_gpu.devices.common.documents import read_query
from ci_gpu.devices.common.locate import find_first_tool
from ci_gpu.devices.common.pci_device import pci_folder, pci_inventory
from ci_gpu.devices.common.rows import CAPTURE_ADVICE, DeviceRow, UnknownLayout, device_number
from ci_gpu.devices.common.tools import ToolOutput, run_tool
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Absent, Source, SourceError
from ci_gpu.devices.vendors import VENDORS_BY_NAME
from ci_gpu.model.devices import Device, Inventory
from ci_gpu.settings import timeouts

_NOT_TEXT = re.compile(r"\x1b\[[0-9;]*m|\x00")  # colours, and the padding of C strings
_NO_DRIVER = re.compile(
    r"driver\s(is\s)?not\s(loaded|initiali[sz]ed|installed)"
    r"|no\s(\w+\s){0,2}(gpu|device|card|aip|mlu|npu|dcu)s?\s(\w+\s)?(found|detected|discovered|available)",
    re.IGNORECASE,
)
_TABLE_OR_JSON = re.compile(r"[|{]")


class ToolForm(NamedTuple):
    """One way to query a tool for its devices: the command-line arguments, and the parser for the output."""

    arguments: tuple[str, ...]
    parse: Callable[[str], list[DeviceRow]]


class ToolSource(Source):
    """A source that runs a tool. A subclass names the tool, and lists the forms for querying it."""

    reads_all_at_once = True
    vendor: ClassVar[str]
    tool: ClassVar[str]  # also the source's name
    forms: ClassVar[tuple[ToolForm, ...]]  # tried in order; the first form that works is used
    # The arguments of any commands that the source runs besides `forms`, so that `doctor --capture` saves
    # them too.
    other_commands: ClassVar[tuple[tuple[str, ...], ...]] = ()
    hidden_variables: ClassVar[tuple[str, ...]] = ()  # environment variables that are not passed to the tool

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.environ: Mapping[str, str] = {
            name: value for name, value in host.environ.items() if name not in self.hidden_variables
        }

    @classmethod
    def locate(cls, host: Host) -> str | None:
        """Returns the tool's path, or None if it is not installed.

        The names and paths to try are listed in `Vendor.tools`.
        """
        vendor_tools = VENDORS_BY_NAME[cls.vendor].tools
        candidates = [name for name in vendor_tools if os.path.basename(name) == cls.tool]
        return find_first_tool(candidates, host.environ)

    def require_tool(self) -> str:
        """Returns the tool's path, or raises Absent if it is not installed."""
        path = self.locate(self.host)
        if path is None:
            raise Absent(f"{self.tool} was not found")
        return path

    def command(self, arguments: Sequence[str]) -> list[str]:
        """Returns the whole command line for these arguments. Raises Absent if the tool is not installed."""
        return [self.require_tool(), *arguments]

    def run(self, arguments: Sequence[str]) -> ToolOutput:
        """Runs the tool and waits for it to exit."""
        return run_tool(self.command(arguments), self.environ, timeouts.TOOL_S)

    def first_working_form(self) -> tuple[ToolForm, list[DeviceRow]]:
        """Tries each form in order. Returns the first form that succeeds, and its rows."""
        errors = []
        for form in self.forms:
            output = self.run(form.arguments)
            try:
                return form, self.parse(form, output)
            except SourceError as error:
                if reason := _NO_DRIVER.search(output.stderr + output.stdout):
                    raise Absent(f"{self.tool}: {reason[0]}") from None
                errors.append(error)
        raise max(errors, key=_informativeness)

    def parse(self, form: ToolForm, output: ToolOutput) -> list[DeviceRow]:
        """Parses a run's output into rows sorted by number, or raises a SourceError with the reason.

        The output is trusted over the exit status, because some tools print a complete table and exit with an
        error, while others print no table and exit with 0.
        """
        if output.status < 0:
            raise SourceError(f"{self.tool} was killed by signal {-output.status}")
        try:
            return _sorted_rows(form.parse(_NOT_TEXT.sub("", output.stdout)))
        except UnknownLayout as error:
            if _has_failed(output):
                reason = self.explain(output.complaint())
                raise SourceError(f"{self.tool} exited with {output.status}: {reason}") from None
            raise self.unknown_layout(str(error)) from None

    def explain(self, complaint: str) -> str:
        """Returns the tool's error message. A subclass may add an explanation of the vendor's error codes."""
        return complaint

    def query_details(self, arguments: Sequence[str], fields: Sequence[str]) -> dict[int, dict[str, str]]:
        """Runs a CSV query for extra fields. Returns them by device number, or {} if the query fails.

        These fields are queried separately from the metrics, because a release that lacks one field rejects
        the whole query.
        """
        try:
            records = read_query(self.run(arguments).stdout, fields)
            return {device_number(record.get("index")): record for record in records}
        except UnknownLayout:
            return {}

    def unknown_layout(self, detail: str) -> UnknownLayout:
        """Returns the error that tells the user that the tool's output could not be parsed."""
        return UnknownLayout(f"{self.tool} printed an unknown layout ({detail}); {CAPTURE_ADVICE}")

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the card's NUMA node, CPU affinity and SR-IOV state from sysfs."""
        yield pci_inventory(pci_folder(self.host, device))


def _sorted_rows(rows: list[DeviceRow]) -> list[DeviceRow]:
    if not rows:
        raise UnknownLayout("no device rows")
    if len({row.number for row in rows}) < len(rows):
        raise UnknownLayout("a device number repeats")
    return sorted(rows, key=lambda row: row.number)


def _has_failed(output: ToolOutput) -> bool:
    """Whether a run with no rows failed, as opposed to succeeding with an unknown layout."""
    if output.status != 0 or not output.stdout.strip():
        return True
    if _TABLE_OR_JSON.search(output.stdout):
        return False
    return failure_in(output.stdout, "") is not None


def _informativeness(error: SourceError) -> tuple[bool, bool]:
    """Ranks errors by how useful they are to report: a rejected flag least, an unknown layout most."""
    return not is_refused_flag(str(error)), isinstance(error, UnknownLayout)
