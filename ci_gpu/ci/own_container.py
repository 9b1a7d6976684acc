"""Detects the container that this process runs in, from the files that container runtimes leave."""

import os
import re

# Finds the container's id in mountinfo. It matches only these three mount points, because a host's mount
# table also lists the folders of all its containers.
_MOUNTED_ID = r"containers/([0-9a-f]{64})/\S* /etc/(?:hostname|hosts|resolv\.conf) "
_CGROUP_ID = r"(?m)[/-]([0-9a-f]{64})(?:\.scope)?(?:/container)?$"
_PODMAN_FILE = "run/.containerenv"


def own_container(root: str = "/") -> dict[str, str]:
    """Returns OpenTelemetry's `container.*` attributes for this process. There are none on a host."""
    podman_facts = dict(re.findall(r'(?m)^(\w+)="(.*)"$', _read(root, _PODMAN_FILE)))
    attributes = {
        "container.id": podman_facts.get("id") or _id_from_proc(root),
        "container.name": podman_facts.get("name"),
        "container.image.name": podman_facts.get("image"),
        "container.runtime.name": _runtime_name(root),
    }
    return {key: value for key, value in attributes.items() if value}


def _id_from_proc(root: str) -> str | None:
    for path, pattern in (("proc/self/cgroup", _CGROUP_ID), ("proc/self/mountinfo", _MOUNTED_ID)):
        if found := re.search(pattern, _read(root, path)):
            return found[1]
    return None


def _runtime_name(root: str) -> str | None:
    for path, name in ((_PODMAN_FILE, "podman"), (".dockerenv", "docker")):
        if os.path.exists(os.path.join(root, path)):
            return name
    return None


def _read(root: str, path: str) -> str:
    """Returns a file's text, which is empty if the file cannot be read."""
    try:
        with open(os.path.join(root, path), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
