"""Reads from Docker's or Podman's `inspect` which devices a container was given."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from ci_gpu.model.devices import MASK_VARIABLES, Container

_CDI_NAME = r"([a-z0-9-]+)\.[a-z0-9.-]+/[\w.-]+=(.+)"  # nvidia.com/gpu=0

# A vendor's runtime hands out the devices that its variable names. Under another runtime, the
# variable means nothing: CUDA's images set it to "all".
_RUNTIME_VARIABLES = {
    "nvidia": "NVIDIA_VISIBLE_DEVICES",
    "amd": "AMD_VISIBLE_DEVICES",
    "habana": "HABANA_VISIBLE_DEVICES",
    "ascend": "ASCEND_VISIBLE_DEVICES",
    "mthreads": "MTHREADS_VISIBLE_DEVICES",
    "neuron": "AWS_NEURON_VISIBLE_DEVICES",
}
_VENDORS = {"huawei": "ascend", "habana": "gaudi"}  # where a runtime or a CDI name differs from ours
_MAX_COUNT = 256


def read_container(inspected: Mapping[str, Any], sysroot: str) -> Container:
    config = inspected.get("Config") or {}
    host_config = inspected.get("HostConfig") or {}
    variables = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
    # Podman shows CDI names, --gpus and a rootless container's nodes only in the command line that made it.
    options = list(_podman_options(config))
    devices = [device["PathOnHost"] for device in host_config.get("Devices") or ()]
    devices += [re.sub(r":(/.*|[rwm]+)$", "", value) for option, value in options if option == "--device"]
    nodes = tuple(dict.fromkeys(_nodes(devices, sysroot)))
    grants = [
        *(grant for request in host_config.get("DeviceRequests") or () for grant in _requested(request)),
        *(grant for name in devices for grant in _cdi(name)),
        *(("nvidia", name) for option, value in options if option == "--gpus" for name in _names(value)),
    ]
    runtime = f"{host_config.get('Runtime')} {os.path.basename(inspected.get('OCIRuntime') or '')}"
    requested = {vendor for vendor, _ in grants}
    for vendor, variable in _RUNTIME_VARIABLES.items():
        if vendor in runtime and vendor not in requested:  # --gpus overrides the variable
            grants += [(vendor, name) for name in _names(variables.get(variable, ""))]
    requests: dict[str, tuple[str, ...]] = {}
    for maker, name in dict.fromkeys(grants):
        vendor = _VENDORS.get(maker, maker)
        requests[vendor] = (*requests.get(vendor, ()), name)
    return Container(
        id=inspected["Id"],
        name=inspected["Name"].lstrip("/"),
        requests=requests,
        device_nodes=("all",) if host_config.get("Privileged") else nodes,
        masks={  # the only part of its environment that is kept
            name: value
            for name, value in variables.items()
            if re.fullmatch(MASK_VARIABLES, name) and name not in _RUNTIME_VARIABLES.values()
        },
        pid=(inspected.get("State") or {}).get("Pid") or 0,
    )


def _requested(request: Mapping[str, Any]) -> list[tuple[str, str]]:
    driver = request.get("Driver")
    names = request.get("DeviceIDs")
    count = request.get("Count") or 0
    if driver == "cdi":
        return [grant for name in names or () for grant in _cdi(name)]
    names = names or (["all"] if count < 0 else map(str, range(min(count, _MAX_COUNT))))
    return [(driver or "nvidia", name) for name in names]


def _cdi(name: str) -> list[tuple[str, str]]:
    match = re.fullmatch(_CDI_NAME, name)
    # `nvidia-ctk` can also name devices gpu0 and mig1:0.
    return [(match[1], re.sub(r"^(gpu|mig)(?=\d)", "", match[2]))] if match else []


def _names(text: str) -> Iterator[str]:
    for name in text.strip("\"'").removeprefix("device=").replace(",", " ").split():
        if name == "ALL":  # as Neuron's hook spells it
            yield "all"
        elif name not in ("void", "none"):
            yield _cdi(name)[0][1] if _cdi(name) else name


def _podman_options(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    words = config.get("CreateCommand") or []
    command = config.get("Cmd") or []
    if command and words[-len(command) :] == command:
        words = words[: -len(command)]  # the job's own program may have a --device too
    for word, following in pairwise([*words, ""]):
        option, has_value, value = word.partition("=")
        yield option, value if has_value else following


def _nodes(paths: Sequence[str], sysroot: str) -> Iterator[str]:
    """A folder such as /dev/dri stands for the nodes in it, and a link for its target.

    Shared nodes such as /dev/nvidiactl and /dev/kfd stay in the list, where they match no device.
    """
    root = os.path.realpath(sysroot)
    for path in filter(os.path.isabs, paths):
        real = os.path.realpath(os.path.join(root, path.lstrip("/")))
        inside = [os.path.join(folder, name) for folder, _, names in os.walk(real) for name in sorted(names)]
        for node in inside or [real]:
            yield "/" + os.path.relpath(node, root)
