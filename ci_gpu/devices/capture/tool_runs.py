"""Runs each installed tool with every command that its source may use, and saves the output."""

import importlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypedDict

from ci_gpu.devices.capture.scrub import Scrubber
from ci_gpu.devices.common.locate import find_tool
from ci_gpu.devices.common.tools import run_tool
from ci_gpu.devices.nvidia.smi.fields import QUERIES
from ci_gpu.devices.nvidia.smi.formats import refused_field
from ci_gpu.devices.source import SourceError
from ci_gpu.devices.vendors import VENDORS
from ci_gpu.settings import timeouts


class SavedRun(TypedDict, total=False):
    """One run of a tool in a capture. It has either a `problem`, or a status and output."""

    tool: str
    arguments: list[str]
    status: int
    stdout: str
    stderr: str
    problem: str


class InstalledTool(NamedTuple):
    """A vendor's tool on this machine, and how to run it."""

    path: str
    commands: tuple[tuple[str, ...], ...] = ()  # the arguments of each run
    hidden_variables: Sequence[str] = ()  # environment variables that are not passed to the tool


def installed_tools(environ: Mapping[str, str]) -> list[InstalledTool]:
    """Lists the tools to capture. A tool that two vendors ship gets both vendors' commands."""
    tools: dict[str, InstalledTool] = {}
    for vendor_name, name, path in _find_tools(environ):
        if name == "neuron-monitor":
            continue  # it never exits, and prints private instance ids and model paths
        if name == "nvidia-smi":
            tools[name] = InstalledTool(path)  # its commands depend on which fields it accepts
            continue
        source = importlib.import_module(f"ci_gpu.devices.{vendor_name}").SOURCES[name]
        earlier = tools[name].commands if name in tools else ()
        commands = (*earlier, *(form.arguments for form in source.forms), *source.other_commands)
        tools[name] = InstalledTool(path, tuple(dict.fromkeys(commands)), source.hidden_variables)
    return list(tools.values())


def _find_tools(environ: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yields the vendor, the name and the preferred path of each tool that is installed."""
    for vendor in VENDORS:
        paths: dict[str, str] = {}
        for candidate in vendor.tools:
            if path := find_tool(candidate, environ):
                paths.setdefault(os.path.basename(path), path)
        for name, path in paths.items():
            yield vendor.name, name, path


class ToolRecorder:
    """Runs one tool, and adds each run to a list as soon as it has ended."""

    def __init__(
        self,
        tool: InstalledTool,
        environ: Mapping[str, str],
        scrubber: Scrubber,
        deadline_s: float,
        runs: list[SavedRun],
    ) -> None:
        self._tool = tool
        self._name = os.path.basename(tool.path)
        self._environ = {name: value for name, value in environ.items() if name not in tool.hidden_variables}
        self._scrubber = scrubber
        self._deadline_s = deadline_s
        self._runs = runs

    def run_all(self) -> None:
        """Runs the tool's commands in turn, until one hangs or cannot be started."""
        if self._name == "nvidia-smi":
            self._run_nvidia_queries()
            return
        for arguments in self._tool.commands:
            if "problem" in self._run(arguments):
                return

    def _run_nvidia_queries(self) -> None:
        """Runs each query, retrying without any field that this release of nvidia-smi rejects."""
        if "problem" in self._run(["-L"]):
            return
        for query in QUERIES:
            fields = ["index", *query]
            while True:
                run = self._run([f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"])
                if "problem" in run:
                    return
                refused = refused_field(run["stdout"] + run["stderr"])
                if refused not in fields:
                    break
                fields.remove(refused)

    def _run(self, arguments: Sequence[str]) -> SavedRun:
        run = SavedRun(tool=self._name, arguments=list(arguments))
        timeout_s = min(timeouts.TOOL_S, self._deadline_s - time.monotonic())
        try:
            output = run_tool([self._tool.path, *arguments], self._environ, timeout_s)
        except SourceError as error:
            run["problem"] = str(error)
        else:
            run["status"] = output.status
            run["stdout"] = self._scrubber.text(output.stdout)
            run["stderr"] = self._scrubber.text(output.stderr)
        self._runs.append(run)
        return run
