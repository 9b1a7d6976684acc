"""Reads from Docker's or Podman's `inspect` which devices a container was given."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ci_gpu.model.devices import MASK_VARIABLES, Container

_CDI_NAME = r"([a-z0-9-]+)\.[a-z0-9.-]+/[\w.-]+=(.+)"  # nvidia.com/gpu=0

# Each vendor's container runtime grants the devices that the vendor's variable lists. Under any other runtime
# the variable has no effect and must be ignored: CUDA's images, for example, always set it to "all".
_RUNTIME_VARIABLES = {
    "nvidia": "NVIDIA_VISIBLE_DEVICES",
    "amd": "AMD_VISIBLE_DEVICES",
    "habana": "HABANA_VISIBLE_DEVICES",
    "ascend": "ASCEND_VISIBLE_DEVICES",
    "mthreads": "MTHREADS_VISIBLE_DEVICES",
    "neuron": "AWS_NEURON_VISIBLE_DEVICES",
}
_VENDORS = {"huawei": "ascend", "habana": "gaudi"}  # runtime and CDI names that differ from ci-gpu's
_MAX_COUNT = 256  # caps the device count of a request, in case it is absurdly large


class _DeviceGrant(NamedTuple):
    """One device that a container was given, or `all`."""

    maker: str  # the vendor, as the runtime or the CDI name spells it
    name: str


def read_container(inspected: Mapping[str, Any], sysroot: str) -> Container:
    """Describes a container, from one entry of the output of `inspect`."""
    inspected = _without_nulls(inspected)
    config = _without_nulls(inspected.get("Config", {}))
    host_config = _without_nulls(inspected.get("HostConfig", {}))
    variables = _variables(config)
    # Podman shows CDI names, --gpus and a rootless container's device nodes only in the command line that
    # created the container, so parse that too.
    devices = [device["PathOnHost"] for device in host_config.get("Devices", ())]
    devices += map(_host_part, _podman_values(config, "--device"))
    grants = _explicit_grants(host_config, devices, _podman_values(config, "--gpus"))
    runtime = f"{host_config.get('Runtime')} {os.path.basename(inspected.get('OCIRuntime', ''))}"
    grants += _runtime_grants(runtime, variables, overridden={grant.maker for grant in grants})
    nodes = tuple(dict.fromkeys(_nodes(devices, sysroot)))
    return Container(
        id=inspected["Id"],
        name=inspected["Name"].lstrip("/"),
        requests=_names_by_vendor(grants),
        device_nodes=("all",) if host_config.get("Privileged") else nodes,
        masks=_masks(variables),  # the rest of the container's environment is discarded
        pid=_without_nulls(inspected.get("State", {})).get("Pid", 0),  # 0 means "not running"
    )


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the fields that are null, which is how the engines write an empty list."""
    return {name: value for name, value in fields.items() if value is not None}


def _variables(config: Mapping[str, Any]) -> dict[str, str]:
    entries = (entry.partition("=") for entry in config.get("Env", ()))
    return {name: value for name, _, value in entries}


def _masks(variables: Mapping[str, str]) -> dict[str, str]:
    names = [name for name in variables if re.fullmatch(MASK_VARIABLES, name)]
    return {name: variables[name] for name in names if name not in _RUNTIME_VARIABLES.values()}


def _host_part(device_option: str) -> str:
    """Returns the HOST of `--device HOST[:INSIDE][:PERMISSIONS]`."""
    return re.sub(r":(/.*|[rwm]+)$", "", device_option)


def _explicit_grants(
    host_config: Mapping[str, Any], devices: Sequence[str], gpus_options: Sequence[str]
) -> list[_DeviceGrant]:
    """Returns what `--gpus` and `--device` have asked for."""
    grants = []
    for request in host_config.get("DeviceRequests", ()):
        grants += _requested_grants(_without_nulls(request))
    grants += filter(None, map(_cdi_grant, devices))
    for option in gpus_options:
        grants += [_DeviceGrant("nvidia", name) for name in _device_names(option)]
    return grants


def _requested_grants(request: Mapping[str, Any]) -> list[_DeviceGrant]:
    """Reads one of Docker's `DeviceRequests`, which has either names or a count."""
    names = request.get("DeviceIDs", [])
    if request.get("Driver") == "cdi":
        return list(filter(None, map(_cdi_grant, names)))
    if not names:
        count = request.get("Count", 0)
        names = ["all"] if count < 0 else map(str, range(min(count, _MAX_COUNT)))
    maker = request.get("Driver") or "nvidia"
    return [_DeviceGrant(maker, name) for name in names]


def _runtime_grants(runtime: str, variables: Mapping[str, str], overridden: set[str]) -> list[_DeviceGrant]:
    """Returns the devices that a vendor's runtime grants through its variable.

    `overridden` lists the vendors to skip, because `--gpus` or `--device` takes precedence for them.
    """
    grants = []
    for maker, variable in _RUNTIME_VARIABLES.items():
        if maker in runtime and maker not in overridden:
            grants += [_DeviceGrant(maker, name) for name in _device_names(variables.get(variable, ""))]
    return grants


def _names_by_vendor(grants: Sequence[_DeviceGrant]) -> dict[str, tuple[str, ...]]:
    names: dict[str, tuple[str, ...]] = {}
    for maker, name in dict.fromkeys(grants):
        vendor = _VENDORS.get(maker, maker)
        names[vendor] = (*names.get(vendor, ()), name)
    return names


def _cdi_grant(text: str) -> _DeviceGrant | None:
    """Parses a Container Device Interface (CDI) name. Returns None if the text is not a CDI name."""
    match = re.fullmatch(_CDI_NAME, text)
    if match is None:
        return None
    # Strip the prefix from names such as gpu0 and mig1:0, which `nvidia-ctk` can also generate.
    return _DeviceGrant(match[1], re.sub(r"^(gpu|mig)(?=\d)", "", match[2]))


def _device_names(text: str) -> Iterator[str]:
    """Yields the devices in the value of `--gpus`, or of a runtime's variable."""
    for name in text.strip("\"'").removeprefix("device=").replace(",", " ").split():
        if grant := _cdi_grant(name):
            yield grant.name
        elif name == "ALL":  # as Neuron's hook spells it
            yield "all"
        elif name not in ("void", "none"):
            yield name


def _podman_values(config: Mapping[str, Any], option: str) -> list[str]:
    """Returns each value of an option in the `podman` command line that made the container."""
    words = config.get("CreateCommand", [])
    job_command = config.get("Cmd", [])
    if job_command and words[-len(job_command) :] == job_command:
        words = words[: -len(job_command)]  # drop the job's command, which may have its own --device option
    values = []
    for word, next_word in pairwise([*words, ""]):
        name, has_value, value = word.partition("=")
        if name == option:
            values.append(value if has_value else next_word)
    return values


def _nodes(paths: Sequence[str], sysroot: str) -> Iterator[str]:
    """Yields the device nodes at these paths, resolving links and expanding folders such as /dev/dri.

    Shared nodes such as /dev/nvidiactl and /dev/kfd are included. They are harmless, since they match no
    device.
    """
    root = os.path.realpath(sysroot)
    for path in filter(os.path.isabs, paths):
        real = os.path.realpath(os.path.join(root, path.lstrip("/")))
        inside = [os.path.join(folder, name) for folder, _, names in os.walk(real) for name in sorted(names)]
        for node in inside or [real]:
            yield "/" + os.path.relpath(node, root)
