"""Devices, their health, and the processes and containers that use them."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypedDict

Owner = Literal["job", "foreign", "unknown"]
RecoveryAction = Literal["none", "reset", "reboot", "drain_and_reset", "other"]
MASK_VARIABLES = (
    r"[A-Z_]+_VISIBLE_(DEVICES|MODULES)|CUDA_DEVICE_ORDER|ZE_AFFINITY_MASK|ZE_FLAT_DEVICE_HIERARCHY"
    r"|TPU_VISIBLE_CHIPS|TPU_RUNTIME_METRICS_PORTS|NEURON_RT_VISIBLE_CORES|NEURON_LOGICAL_NC_CONFIG"
)


class Inventory(TypedDict, total=False):
    """What does not change during a job. A key that the vendor does not give is left out."""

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
    unified_memory: bool  # its memory is the host's, and the figures cover all that it can map
    # The sampler adds these two.
    reports_faults: bool  # its source gives error counts, alarms or the driver's events
    metric_sources: dict[str, str]  # by metric: the source that filled in for the device's own


class Device(NamedTuple):
    """A GPU or another accelerator, or a part of one."""

    uuid: str
    index: int  # type: ignore[assignment]  # hides tuple.index
    name: str
    vendor: str
    source: str
    parent_uuid: str | None = None  # set on a MIG slice or another partition
    memory_pool: str | None = None  # devices with the same value report the same memory: never sum them
    aliases: tuple[str, ...] = ()  # what else a container runtime may call it: "/dev/nvidia3", "1:0"
    mask_variable: str | None = None  # the variable that selects it for a child of the job
    mask_value: str | None = None  # its entry in that variable
    inventory: Inventory = {}


class Health(NamedTuple):
    """What a device says of its own state. A source gives it piece by piece, and changes become faults."""

    uuid: str
    uncorrected_errors: int | None = None  # ECC counts, since the driver was loaded
    corrected_errors: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    recovery_action: RecoveryAction | None = None
    alarm: str | None = None  # the vendor's own words; empty if the device reports itself healthy
    is_lost: bool | None = None  # the driver answered that the device is gone


class Process(NamedTuple):
    """A process that uses a device. A source fills in what the driver says, and the probe the rest."""

    pid: int
    memory_bytes: int | None = None
    name: str | None = None
    user: str | None = None
    owner: Owner = "unknown"
    lineage: tuple[str, ...] = ()  # `procfs.identity` of itself, each ancestor, and its test process


class Container(NamedTuple):
    """What a container runtime gave to the job's container, seen from the host."""

    id: str
    name: str
    requests: Mapping[str, tuple[str, ...]]  # by vendor: UUIDs, host numbers or aliases, or ("all",)
    device_nodes: tuple[str, ...]  # host paths; ("all",) for a privileged container
    masks: Mapping[str, str]  # CUDA_VISIBLE_DEVICES and its kin, as set inside
    pid: int = 0  # of its first process, if it has started


def is_mask(narrowed_by: str | None) -> bool:
    """Whether the devices were chosen by a mask: a vendor's variable such as CUDA_VISIBLE_DEVICES.

    Unlike a container, a mask does not stop the job from using other devices.
    """
    return bool(narrowed_by and re.fullmatch(MASK_VARIABLES, narrowed_by))
