"""Saves what each vendor's tool and sysfs give on this machine, so that a bug report can be replayed."""

import glob
import importlib
import json
import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ci_gpu.devices import platform_files
from ci_gpu.devices.common import sysfs
from ci_gpu.devices.common.locate import find_tool
from ci_gpu.devices.common.tools import run_tool
from ci_gpu.devices.nvidia.smi.fields import QUERIES
from ci_gpu.devices.nvidia.smi.formats import refused_field
from ci_gpu.devices.scrub import Scrubber
from ci_gpu.devices.source import SourceError
from ci_gpu.devices.vendors import VENDORS
from ci_gpu.model.devices import MASK_VARIABLES
from ci_gpu.model.errors import UserError
from ci_gpu.settings import timeouts
from ci_gpu.version import __version__

FORMAT = 1
_CARD = "sys/class/drm/card*/device"
_NODE = "sys/class/kfd/kfd/topology/nodes/*"
_CARD_FILES = (
    "vendor uevent revision unique_id product_name numa_node local_cpulist current_compute_partition "
    "gpu_busy_percent mem_busy_percent mem_info_vram_* mem_info_gtt_* ras/umc_err_count drm/renderD*/dev "
    "pcie_replay_count power/runtime_status"
)
_SENSOR_FILES = "temp*_input temp*_label power1_* freq1_input pwm1 pwm1_max in1_label fan1_input"
_FILES = (
    *(f"{_CARD}/{name}" for name in _CARD_FILES.split()),
    *(f"{_CARD}/hwmon/hwmon*/{name}" for name in _SENSOR_FILES.split()),
    *(f"{_NODE}/{name}" for name in ("properties", "gpu_id", "mem_banks/0/properties")),
    "sys/class/drm/renderD*/device/uevent",
    "sys/module/amdgpu/version",
    "proc/meminfo",
)
_MASK = re.compile(MASK_VARIABLES)
_DECIMAL_SERIAL = re.compile(r"^((?:unique|hive)_id )(\d+)", re.MULTILINE)

Run = Callable[[Sequence[str]], dict[str, Any]]


def write_capture(path: str, environ: Mapping[str, str], sysroot: str) -> None:
    scrubber = Scrubber(environ)
    runs: list[dict[str, Any]] = []
    files: dict[str, str | dict[str, Any]] = {}
    deadline = time.monotonic() + timeouts.CAPTURE_S

    def run(tool: str, hidden: Sequence[str], arguments: Sequence[str]) -> dict[str, Any]:
        answer: dict[str, Any] = {"tool": os.path.basename(tool), "arguments": list(arguments)}
        try:
            shown = {name: value for name, value in environ.items() if name not in hidden}
            output = run_tool([tool, *arguments], shown, min(timeouts.TOOL_S, deadline - time.monotonic()))
            answer |= {
                "status": output.status,
                "stdout": scrubber.text(output.stdout),
                "stderr": scrubber.text(output.stderr),
            }
        except SourceError as error:
            answer["problem"] = str(error)
        runs.append(answer)
        return answer

    tasks = [partial(ask, partial(run, tool, hidden)) for tool, ask, hidden in _tools(environ)]
    # Threads, as a read of sysfs can hang in the driver just as a tool can.
    threads = [
        threading.Thread(target=t, daemon=True)
        for t in (*tasks, partial(_read_files, sysroot, scrubber, files))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline + 1 - time.monotonic())
    capture = {
        "format": FORMAT,
        "version": __version__,
        "complete": not any(thread.is_alive() for thread in threads),
        "masks": {name: scrubber.text(value) for name, value in environ.items() if _MASK.fullmatch(name)},
        "runs": sorted(runs, key=lambda answer: answer["tool"]),
        "files": dict(files),
    }
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(json.dumps(capture, indent=1) + "\n")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _tools(environ: Mapping[str, str]) -> list[tuple[str, Callable[[Run], None], Sequence[str]]]:
    """Each tool that is here, how to put to it all that its sources may ask, and what it must not see."""
    commands: dict[str, list[tuple[str, ...]]] = {}
    paths: dict[str, str] = {}
    hidden: dict[str, Sequence[str]] = {}
    for vendor in VENDORS:
        found = {os.path.basename(p): p for name in reversed(vendor.tools) if (p := find_tool(name, environ))}
        found.pop("neuron-monitor", None)  # it never ends, and prints instance ids and models' paths
        paths |= found
        for name in found.keys() - {"nvidia-smi"}:
            source = importlib.import_module(f"ci_gpu.devices.{vendor.name}").SOURCES[name]
            hidden[name] = source.hidden_variables
            commands.setdefault(name, []).extend(
                [*(f.arguments for f in source.forms), *source.other_commands]
            )
    return [
        (path, partial(_ask, commands[name]) if name in commands else _ask_nvidia, hidden.get(name, ()))
        for name, path in paths.items()
    ]


def _ask(commands: Sequence[tuple[str, ...]], run: Run) -> None:
    for arguments in dict.fromkeys(commands):
        if "problem" in run(arguments):
            return


def _ask_nvidia(run: Run) -> None:
    queries = [["index", *fields] for fields in QUERIES]
    answer = run(["-L"])
    while queries and "problem" not in answer:
        answer = run([f"--query-gpu={','.join(queries[0])}", "--format=csv,noheader,nounits"])
        refused = refused_field(answer.get("stdout", "") + answer.get("stderr", ""))
        if refused in queries[0]:
            queries[0].remove(refused)
        else:
            del queries[0]


def _read_files(sysroot: str, scrubber: Scrubber, files: dict[str, str | dict[str, Any]]) -> None:
    for node in glob.glob("dev/dri/renderD*", root_dir=sysroot):
        files[node] = "" if sysfs.can_open(os.path.join(sysroot, node)) else {"problem": "cannot be opened"}
    files |= dict.fromkeys(platform_files.node_names(sysroot), "")
    patterns = (*_FILES, *platform_files.file_patterns(sysroot))
    for name in (name for pattern in patterns for name in sorted(glob.glob(pattern, root_dir=sysroot))):
        try:
            text = sysfs.read_bytes(os.path.join(sysroot, name)).decode(errors="replace")
        except OSError as error:
            files[name] = {"problem": error.strerror}
            continue
        if name.endswith(("/unique_id", *platform_files.SERIAL_FILES)):
            files[name] = scrubber.text(f"unique_id: {text}").removeprefix("unique_id: ")
        else:
            files[name] = _DECIMAL_SERIAL.sub(
                lambda match: f"{match[1]}{scrubber.number(int(match[2]))}", text
            )
