"""Devices, their health, and the processes and containers that use them."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypedDict

Owner = Literal["job", "foreign", "unknown"]
RecoveryAction = Literal["none", "reset", "reboot", "drain_and_reset", "other"]
# A regular expression for the names of the environment variables that select or order a job's devices.
MASK_VARIABLES = (
    r"[A-Z_]+_VISIBLE_(DEVICES|MODULES)|CUDA_DEVICE_ORDER|ZE_AFFINITY_MASK|ZE_FLAT_DEVICE_HIERARCHY"
    r"|TPU_VISIBLE_CHIPS|TPU_RUNTIME_METRICS_PORTS|NEURON_RT_VISIBLE_CORES|NEURON_LOGICAL_NC_CONFIG"
)


class Inventory(TypedDict, total=False):
    """Facts about a device that do not change during a job.

    Keys that the vendor does not report are omitted.
    """

    driver_version: str
    runtime_version: str
    compute_capability: str
    gfx_target: str
    architecture: str
    cores: int
    brand: str
    card_index: int
    chip_index: int
    pci_address: str  # 0000:3b:00.0
    numa_node: int
    cpu_affinity: str  # 0-15,32-47
    partition: bool
    vgpu: bool
    sriov_function: bool
    parent: str  # the UUID or PCI address of the device that this one is a part of
    power_limit_w: float
    default_power_limit_w: float
    fan_percent: int
    compute_mode: str
    display_active: bool
    roce_address: str
    roce_netmask: str
    roce_gateway: str
    unified_memory: bool  # the device uses host memory, and the figures cover all that it can map
    # The remaining keys are added by the sampler, not by the source.
    reports_faults: bool  # the source reports error counts, alarms or driver events
    metric_sources: dict[str, str]  # for each metric that the main source lacks, the source that supplied it


class Device(NamedTuple):
    """A GPU or another accelerator, or a part of one."""

    uuid: str
    index: int  # type: ignore[assignment]  # hides tuple.index
    name: str
    vendor: str
    source: str  # the name of the library, tool or files through which the device is read
    parent_uuid: str | None = None  # set on a MIG slice or another partition
    memory_pool: str | None = None  # devices with the same value report the same memory: never sum them
    aliases: tuple[str, ...] = ()  # other names that a container runtime may use: "/dev/nvidia3", "1:0"
    mask_variable: str | None = None  # the variable that selects this device for a child process
    mask_value: str | None = None  # the value that identifies this device in `mask_variable`
    inventory: Inventory = {}


class Health(NamedTuple):
    """The health that a device reports.

    A source may fill in only some fields at a time. The sampler turns changes into `Fault` records.
    """

    uuid: str
    uncorrected_errors: int | None = None  # ECC counts, since the driver was loaded
    corrected_errors: int | None = None
    remap_pending: bool | None = None  # a faulty memory row is waiting to be remapped
    remap_failed: bool | None = None  # a faulty memory row could not be remapped
    recovery_action: RecoveryAction | None = None  # what the driver says is needed to recover the device
    alarm: str | None = None  # the vendor's own words; empty if the device reports itself healthy
    is_lost: bool | None = None  # the driver answered that the device is gone


class Process(NamedTuple):
    """A process that uses a device.

    The source fills in what the driver reports, and the probe adds the other fields.
    """

    pid: int
    memory_bytes: int | None = None
    name: str | None = None
    user: str | None = None
    owner: Owner = "unknown"
    # The `procfs.identity` of this process, of each of its ancestors, and of the test process that it belongs
    # to.
    lineage: tuple[str, ...] = ()
    # It is in a container of unknown owner, and another job was on the host that may have started that.
    is_contested: bool = False


class Container(NamedTuple):
    """The devices that a container runtime granted to the job's container, as seen from the host."""

    id: str
    name: str
    requests: Mapping[str, tuple[str, ...]]  # by vendor: UUIDs, host numbers or aliases, or ("all",)
    device_nodes: tuple[str, ...]  # host paths; ("all",) for a privileged container
    masks: Mapping[str, str]  # CUDA_VISIBLE_DEVICES and similar variables, as set inside the container
    pid: int = 0  # the container's first process; 0 if the container has not started


def cuda_version_of(inventory: Inventory) -> int | None:
    """The newest CUDA that an NVIDIA device's driver supports, as CUDA numbers it: 12080 is 12.8."""
    version = re.fullmatch(r"(\d{1,3})\.(\d{1,2})", inventory.get("runtime_version", ""))
    return int(version[1]) * 1000 + int(version[2]) * 10 if version else None


def format_cuda_version(version: int) -> str:
    """Formats CUDA's number for a version, as in `12.8`."""
    return f"{version // 1000}.{version % 1000 // 10}"


def is_mask(narrowed_by: str | None) -> bool:
    """Whether the devices were chosen by a mask: a vendor's variable such as CUDA_VISIBLE_DEVICES.

    Unlike a container, a mask does not stop the job from using other devices.
    """
    return bool(narrowed_by and re.fullmatch(MASK_VARIABLES, narrowed_by))
