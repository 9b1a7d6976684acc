"""Finds tools, libraries and device nodes without running or loading them."""

import os
from collections.abc import Iterable, Mapping

_LOADER_CACHE = "/etc/ld.so.cache"
_LOADER_DEFAULTS = ("/lib", "/usr/lib", "/lib64", "/usr/lib64", f"/usr/lib/{os.uname().machine}-linux-gnu")


def find_tool(name: str, environ: Mapping[str, str]) -> str | None:
    """Returns the path of an executable, given either a name to find on PATH or an absolute path."""
    folders = ["/"] if os.path.isabs(name) else environ.get("PATH", os.defpath).split(":")
    for folder in folders:
        path = os.path.join(folder, name)
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return os.path.abspath(path)
    return None


def find_first_tool(names: Iterable[str], environ: Mapping[str, str]) -> str | None:
    """Returns the path of the first of these tools that is installed."""
    for name in names:
        if path := find_tool(name, environ):
            return path
    return None


def find_library(name: str, environ: Mapping[str, str]) -> str | None:
    """Returns the name to pass to the dynamic loader, or None if the library seems not to be installed."""
    if os.path.isabs(name):
        return name if os.path.exists(name) else None
    folders = (*filter(None, environ.get("LD_LIBRARY_PATH", "").split(":")), *_LOADER_DEFAULTS)
    if any(os.path.exists(os.path.join(folder, name)) for folder in folders):
        return name
    try:
        with open(_LOADER_CACHE, "rb") as cache:
            return name if os.fsencode(name) + b"\0" in cache.read() else None
    except OSError:
        return None


def has_node(pattern: str) -> bool:
    """Whether a path exists. A trailing `*` matches any suffix."""
    if not pattern.endswith("*"):
        return os.path.exists(pattern)
    folder, prefix = os.path.split(pattern[:-1])
    try:
        return any(name.startswith(prefix) for name in os.listdir(folder))
    except OSError:
        return False
