"""A machine that can be given the devices of any source, for the real program or for this process."""

import importlib
import json
import os
from collections.abc import Callable
from typing import NamedTuple

from ci_gpu.devices.amd.rocm_tool import SHOW_METRICS
from ci_gpu.devices.common.scope import narrow
from ci_gpu.model.devices import Process
from tests.devices.neuron import neuron_host
from tests.devices.nvidia.jetson import jetson_host
from tests.devices.stand_ins import layouts, libraries, trees
from tests.devices.stand_ins.layouts import CARDS, HELD_MIB, MIB
from tests.devices.tpu import tpu_host
from tests.support.nvidia import Nvidia
from tests.support.replay import Tool, write_tree
from tests.support.sources import (
    make_host,
    read_whole,
)
from tests.support.waiting import wait_for

ROCM_SMI = " ".join(SHOW_METRICS)
HYGON = 0x1D94


class Machine:
    def __init__(self, program, monkeypatch, builds):
        self.program, self.env, self.warnings = program, program.env, []
        self.driver = libraries.Driver(program.folder / "driver")
        self.env["STAND_IN"] = str(self.driver.folder)
        monkeypatch.setenv("STAND_IN", self.env["STAND_IN"])
        self._builds, self._tools, self._sources = builds, {}, []
        self.tpu_runtimes = []

    def tool(self, name):
        if name not in self._tools:
            self._tools[name] = Tool(self.program.bin, name)
        return self._tools[name]

    def tree(self, files):
        write_tree(self.program.sysroot, files)

    def library(self, name, cards):
        folders = (str(libraries.build(name, self._builds)), self.env.get("LD_LIBRARY_PATH"))
        self.env["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
        self.driver.set_cards(cards)

    def tpu_runtime(self):
        """One more, not yet started. Its port is named in place of the default one."""
        self.tpu_runtimes.append(tpu_host.Runtime())
        self.env[tpu_host.PORTS] = ",".join(str(runtime.port) for runtime in self.tpu_runtimes)
        return self.tpu_runtimes[-1]

    def install(self, case, cards=CARDS):
        """Called again, it changes the figures."""
        CASES[case].install(self, cards)

    def look(self, *args, status=0, **variables):
        """Runs `devices` or `wait` as a warm copy. From this process, each probe would be a new Python."""
        return self.program.run(*args, status=status, **variables)

    def host(self, **options):
        variables = {name: options.pop(name) for name in list(options) if name.isupper()}
        if self.tpu_runtimes and (container := options.get("container")):
            masks = {tpu_host.PORTS: self.env[tpu_host.PORTS]} | container.masks
            options["container"] = container._replace(masks=masks)
        return make_host(
            self.env | variables, str(self.program.sysroot), 0.1, warn=self.warnings.append, **options
        )

    def source(self, case, **options):
        module = importlib.import_module(f"ci_gpu.devices.{CASES[case].vendor}")
        self._sources.append(module.SOURCES[CASES[case].source](self.host(**options)))
        return self._sources[-1]

    def open(self, case, named=(), **options):
        """The source and the job's devices, as a probe gets them."""
        source = self.source(case, **options)
        select = importlib.import_module(f"ci_gpu.devices.{CASES[case].vendor}").select
        return source, narrow(source.discover(), source.host, named, select)

    def close(self):
        for resource in (*self._sources, *self.tpu_runtimes):
            resource.close()


class Case(NamedTuple):
    vendor: str
    source: str
    install: Callable
    mask: str
    lacks: tuple[
        str, ...
    ] = ()  # "load", "memory", "total", "temperature", "power", "processes", "process memory"
    mask_entries: tuple[str, ...] = ("0", "1", "2")  # what selects each card, of as many as it can have
    total_bytes: int | None = None  # where the model fixes it

    @property
    def cards(self):
        return CARDS[: len(self.mask_entries)]


def _tool(name, arguments, layout):
    return lambda machine, cards: machine.tool(name).answer(arguments, layout(cards))


def _library(name):
    return lambda machine, cards: machine.library(name, cards)


def _on_tree(install, pci_vendor=0x1002):
    def both(machine, cards):
        machine.tree(trees.amd_tree(cards, pci_vendor))
        install(machine, cards)

    return both


def _nothing(machine, cards):
    pass


def _dcmi_v2(machine, cards):
    machine.library("dcmi", cards)
    machine.driver.set(libraries.LIBRARY, dcmi_init=-8255)


def _amd_smi(machine, cards):
    machine.tool("amd-smi").answer("static --json", layouts.amd_smi_static(cards))
    machine.tool("amd-smi").answer("metric *", layouts.amd_smi_metric(cards))


def _xpu_smi(machine, cards):
    tool = machine.tool("xpu-smi")
    tool.answer("discovery -j", json.dumps({"device_list": list(map(layouts.xpu_smi_device, cards))}))
    for card in cards:
        size = {"memory_physical_size_byte": str(card.total_mib * MIB)}
        tool.answer(f"discovery -d {card.number} -j", json.dumps(layouts.xpu_smi_device(card) | size))
    tool.answer("dump*--metrics *", stderr="The following argument was not expected: --metrics\n", status=2)
    tool.answer("dump * -t *", "Error: Tile not found\n")
    tool.answer("dump -d -1 *", layouts.xpu_smi_dump(cards))
    tool.answer("dump *", layouts.xpu_smi_dump(cards), every_s=0.05)


def _nvidia(machine, cards):
    nvidia = Nvidia(machine.program.folder / "nvidia")
    if not nvidia.gpus:
        nvidia.install(machine.env)
        nvidia.load()
        nvidia.add_gpus(len(cards), memory_reserved_bytes=0)
    for gpu, card in zip(nvidia.gpus, cards, strict=True):
        held_mib = HELD_MIB if card.pid else 0
        gpu.set(utilization=card.load, temperature_c=card.celsius, power_mw=card.watts * 1000)
        gpu.set(memory_used_bytes=(card.used_mib - held_mib) * MIB, memory_total_bytes=card.total_mib * MIB)
        if card.pid:
            gpu.hold(held_mib * MIB, card.pid)


def _tpu(machine, cards):
    runtime = machine.tpu_runtimes[0] if machine.tpu_runtimes else machine.tpu_runtime()
    nodes = tpu_host.add_chips(machine.program.sysroot, len(cards))
    runtime.set({tpu_host.SPARSE_IDS[card.number]: card.figures for card in cards}).start(nodes[0])


def _neuron_sysfs(machine, cards):
    for card in cards:
        machine.tree(neuron_host.chip_files(card.number, (card.used_mib * MIB, 0)))


def _neuron_monitor(machine, cards):
    _neuron_sysfs(machine, cards)
    runtimes = [
        neuron_host.runtime(
            card.pid or 7000 + card.number,
            {2 * card.number: (card.load, HELD_MIB * MIB), 2 * card.number + 1: (card.load, 0)},
            range(2 * len(cards)),
        )
        for card in cards
        if card.used_mib
    ]
    neuron_host.print_records(machine.tool("neuron-monitor"), neuron_host.record(runtimes, len(cards)))


def _neuron(source, install, *lacks):
    lacks = ("temperature", "power", *lacks)
    return Case(
        "neuron", source, install, "NEURON_RT_VISIBLE_CORES", lacks, ("0-1", "2-3", "4-5"), 32768 * MIB
    )


def _jetson(module, with_nvml):
    def install(machine, cards):
        card = cards[0]
        machine.tree(
            jetson_host.board_files(module, card.load, card.celsius, card.watts, card.used_mib * 1024)
        )
        if with_nvml:
            _nvidia(machine, [card])

    return install


_CUDA, _HIP, _ASCEND, _MUSA = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ASCEND_RT", "MUSA"))
_HABANA, _NO_PROCESSES = "HABANA_VISIBLE_MODULES", ("processes",)
_HYGON_JSON = f"{ROCM_SMI} --json"

CASES = {
    "nvml": Case("nvidia", "nvml", _nvidia, _CUDA),
    "nvidia-smi": Case("nvidia", "nvidia-smi", _nvidia, _CUDA),
    "jetson-nvml": Case("nvidia", "jetson-nvml", _jetson(jetson_host.THOR, True), _CUDA, ("total",), ("0",)),
    "jetson-sysfs": Case(
        "nvidia", "jetson-sysfs", _jetson(jetson_host.NANO, False), _CUDA, ("total", "processes"), ("0",)
    ),
    "amdsmi": Case("amd", "amdsmi", _on_tree(_library("amd_smi")), _HIP),
    "amd-sysfs": Case("amd", "amd-sysfs", _on_tree(_nothing), _HIP),
    "amd-smi": Case("amd", "amd-smi", _on_tree(_amd_smi), _HIP),
    "amd-smi alone": Case("amd", "amd-smi", _amd_smi, _HIP, _NO_PROCESSES),
    "rocm-smi": Case("amd", "rocm-smi", _on_tree(_tool("rocm-smi", f"{ROCM_SMI} *", layouts.rocm_smi)), _HIP),
    "dcmi": Case("ascend", "dcmi", _library("dcmi"), _ASCEND),
    "dcmi v2": Case("ascend", "dcmi", _dcmi_v2, _ASCEND),
    "npu-smi": Case("ascend", "npu-smi", _tool("npu-smi", "info", layouts.npu_smi), _ASCEND),
    "npu-smi duo": Case(
        "ascend", "npu-smi", _tool("npu-smi", "info", layouts.npu_smi_duo), _ASCEND, ("power", "processes")
    ),
    "hygon-sysfs": Case("hygon", "hygon-sysfs", _on_tree(_nothing, HYGON), _HIP),
    "hy-smi": Case(
        "hygon", "hy-smi", _on_tree(_tool("hy-smi", _HYGON_JSON, layouts.hy_smi_json), HYGON), _HIP
    ),
    "hy-smi table": Case(
        "hygon", "hy-smi", _tool("hy-smi", "", layouts.hy_smi_table), _HIP, ("memory", "processes")
    ),
    "hygon rocm-smi": Case(
        "hygon", "rocm-smi", _tool("rocm-smi", _HYGON_JSON, layouts.hy_smi_json), _HIP, _NO_PROCESSES
    ),
    "ixml": Case("iluvatar", "ixml", _library("ixml"), _CUDA),
    "ixsmi": Case(
        "iluvatar", "ixsmi", _tool("ixsmi", "*power.draw *", layouts.ixsmi_csv), _CUDA, _NO_PROCESSES
    ),
    "ixsmi table": Case("iluvatar", "ixsmi", _tool("ixsmi", "", layouts.ixsmi), _CUDA),
    "mtml": Case("mthreads", "mtml", _library("mtml"), _MUSA, _NO_PROCESSES),
    "mthreads-gmi": Case(
        "mthreads", "mthreads-gmi", _tool("mthreads-gmi", "-q --json", layouts.gmi_json), _MUSA, _NO_PROCESSES
    ),
    "mthreads-gmi table": Case(
        "mthreads", "mthreads-gmi", _tool("mthreads-gmi", "", layouts.gmi_table), _MUSA, ("power",)
    ),
    "xpu-smi": Case("intel", "xpu-smi", _xpu_smi, "ZE_AFFINITY_MASK", _NO_PROCESSES),
    "hl-smi": Case("gaudi", "hl-smi", _tool("hl-smi", "", layouts.hl_smi), _HABANA),
    "hl-smi query": Case(
        "gaudi", "hl-smi", _tool("hl-smi", "*power.draw *", layouts.hl_smi_csv), _HABANA, _NO_PROCESSES
    ),
    "cnmon": Case("cambricon", "cnmon", _tool("cnmon", "", layouts.cnmon), "MLU_VISIBLE_DEVICES"),
    "mx-smi": Case("metax", "mx-smi", _tool("mx-smi", "", layouts.mx_smi), _CUDA),
    "tpu-runtime": Case(
        "tpu", "tpu-runtime", _tpu, "TPU_VISIBLE_CHIPS", ("temperature", "power", "process memory")
    ),
    "neuron-monitor": _neuron("neuron-monitor", _neuron_monitor),
    "neuron-sysfs": _neuron("neuron-sysfs", _neuron_sysfs, "load", "processes"),
    "simulated": Case("simulated", "simulated", _nothing, "CI_GPU_DEVICES"),
}


def figures_of(reading):
    return tuple(reading[1:6])


def expected_figures(case, card):
    load, used, total, celsius, watts = card.figures
    lacks = CASES[case].lacks
    return (
        None if "load" in lacks else load,
        None if "memory" in lacks else used,
        None if "memory" in lacks or "total" in lacks else CASES[case].total_bytes or total,
        None if "temperature" in lacks else celsius,
        None if "power" in lacks else watts,
    )


def expected_holders(case, card):
    if "process memory" in CASES[case].lacks:  # found by its open node, so it is a real process
        return [Process(os.getpid())]
    return None if "processes" in CASES[case].lacks else [Process(card.pid, HELD_MIB * MIB)]


def read_all(source, devices):
    """The first tick that misses no device. On a loaded machine a tool may miss some."""
    return wait_for(
        lambda: len(readings := read_whole(source, devices)) == len(devices) and readings, "a whole tick"
    )
