"""What every source that runs a vendor's tool does: find it, ask it, and say why that failed."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from ci_gpu.devices.common.complaints import failure_in, is_refused_flag
from ci_gpu.devices.common.documents import read_query
from ci_gpu.devices.common.locate import find_tool
from ci_gpu.devices.common.rows import Row, UnknownLayout, device_number
from ci_gpu.devices.common.sysfs import pci_folder, pci_inventory
from ci_gpu.devices.common.tools import Output, run_tool
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Absent, Source, SourceError
from ci_gpu.devices.vendors import VENDORS
from ci_gpu.model.devices import Device, Inventory
from ci_gpu.settings import timeouts

_NOT_TEXT = re.compile(r"\x1b\[[0-9;]*m|\x00")  # colours, and the padding of C strings
_NO_DRIVER = re.compile(
    r"driver\s(is\s)?not\s(loaded|initiali[sz]ed|installed)"
    r"|no\s(\w+\s){0,2}(gpu|device|card|aip|mlu|npu|dcu)s?\s(\w+\s)?(found|detected|discovered|available)",
    re.IGNORECASE,
)
_TABLE_OR_JSON = re.compile(r"[|{]")


class Form(NamedTuple):
    """One way to ask a tool for its devices."""

    arguments: tuple[str, ...]
    parse: Callable[[str], list[Row]]


class ToolSource(Source):
    """A vendor gives its tool's name, and the forms in which the tool can be asked."""

    reads_all_at_once = True
    vendor: ClassVar[str]
    tool: ClassVar[str]  # also the source's name
    forms: ClassVar[tuple[Form, ...]]  # the first that the tool understands is used
    other_commands: ClassVar[tuple[tuple[str, ...], ...]] = ()  # the rest of what a capture should hold
    hidden_variables: ClassVar[tuple[str, ...]] = ()  # the job's variables that the tool must not see

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.environ: Mapping[str, str] = {
            name: value for name, value in host.environ.items() if name not in self.hidden_variables
        }

    @classmethod
    def locate(cls, host: Host) -> str | None:
        places = next(vendor.tools for vendor in VENDORS if vendor.name == cls.vendor)
        found = (find_tool(place, host.environ) for place in places if place.rpartition("/")[2] == cls.tool)
        return next(filter(None, found), None)

    def command(self, arguments: Sequence[str]) -> list[str]:
        path = self.locate(self.host)
        if path is None:
            raise Absent(f"{self.tool} was not found")
        return [path, *arguments]

    def run(self, arguments: Sequence[str]) -> Output:
        return run_tool(self.command(arguments), self.environ, timeouts.TOOL_S)

    def first_answer(self) -> tuple[Form, list[Row]]:
        errors = []
        for form in self.forms:
            output = self.run(form.arguments)
            try:
                return form, self.parse(form, output)
            except SourceError as error:
                if reason := _NO_DRIVER.search(output.stderr + output.stdout):
                    raise Absent(f"{self.tool}: {reason[0]}") from None
                errors.append(error)
        # Anything says more than the refusal of a flag that this version lacks.
        raise min(errors, key=lambda e: (is_refused_flag(str(e)), not isinstance(e, UnknownLayout)))

    def parse(self, form: Form, output: Output) -> list[Row]:
        """Some tools exit with an error after a whole table, and others with 0 after none."""
        if output.status < 0:
            raise SourceError(f"{self.tool} was killed by signal {-output.status}")
        try:
            rows = sorted(form.parse(_NOT_TEXT.sub("", output.stdout)), key=lambda row: row.number)
            if not rows or len({row.number for row in rows}) < len(rows):
                raise UnknownLayout("a device number repeats" if rows else "no device rows")
        except UnknownLayout as error:
            has_failed = failure_in(output.stdout, "") and not _TABLE_OR_JSON.search(output.stdout)
            if output.status or has_failed or not output.stdout.strip():
                reason = self.explain(output.complaint())
                raise SourceError(f"{self.tool} exited with {output.status}: {reason}") from None
            raise self.unknown_layout(str(error)) from None
        return rows

    def explain(self, complaint: str) -> str:
        """The tool's words, and what its vendor's codes in them mean."""
        return complaint

    def query_details(self, arguments: Sequence[str], fields: Sequence[str]) -> dict[int, dict[str, str]]:
        """CSV fields by device number. They are asked apart, as a version that lacks one refuses them all."""
        try:
            records = read_query(self.run(arguments).stdout, fields)
            return {device_number(record.get("index")): record for record in records}
        except UnknownLayout:
            return {}

    def unknown_layout(self, detail: str) -> UnknownLayout:
        advice = "`ci-gpu doctor --capture FILE` saves it for a bug report"
        return UnknownLayout(f"{self.tool} printed an unknown layout ({detail}); {advice}")

    def inventory(self, device: Device) -> Iterator[Inventory]:
        yield pci_inventory(pci_folder(self.host, device))
