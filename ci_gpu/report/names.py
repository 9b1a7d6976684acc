"""What a report calls devices, processes and counts."""

import re
from collections import Counter

from ci_gpu.model.devices import Process
from ci_gpu.model.plain_text import plain
from ci_gpu.model.units import format_size
from ci_gpu.report.types import Report

MAX_NAME_CHARACTERS = 160


def device_labels(report: Report) -> dict[str, str]:
    """By UUID: `GPU 0`, with its host where there are several, and its UUID where that still repeats."""
    several_hosts = len({d.host for d in report.devices}) > 1
    labels = {
        d.uuid: f"GPU {d.index}" + (f" on {word(d.host or '', 40)}" if several_hosts else "")
        for d in report.devices
    }
    uses = Counter(labels.values())
    return {u: label if uses[label] == 1 else f"{label} ({word(u, 16)})" for u, label in labels.items()}


def shorten(name: str, most: int = MAX_NAME_CHARACTERS) -> str:
    """Plain text of bounded length. Both ends stay, since a test's id differs from the next at its end."""
    if len(name) > most:
        head = (most - 3) // 3
        name = name[:head] + "..." + name[head + 3 - most :]
    return plain(name)


def word(name: str, most: int = 20) -> str:
    """A name that should be one word, such as a host's, made fit to stand in a sentence without quotes."""
    return re.sub(r"[^\w.-]", "?", shorten(name, most), flags=re.ASCII)


def quoted(name: str) -> str:
    """A name inside a sentence. It has no double quote of its own, so a page can find it and set it apart."""
    return '"' + shorten(name).replace('"', "'") + '"'


def describe_process(process: Process) -> str:
    details = [f"pid {process.pid}"] if process.name else []
    details += [f"user {quoted(process.user)}"] if process.user else []
    details += [format_size(process.memory_bytes)] if process.memory_bytes else []
    name = quoted(process.name) if process.name else f"pid {process.pid}"
    return f"{name} ({', '.join(details)})" if details else name


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def cores(number: float | None) -> str:
    """Only a true 0 reads as 0."""
    if number is None:
        return "unknown"
    figure = "<0.01" if 0 < number < 0.005 else f"{round(number, 1 if number >= 0.95 else 2):g}"
    return f"{figure} {'core' if figure == '1' else 'cores'}"


def listing(items: list[str], most: int = 3, total: int = 0) -> str:
    """`total` is for a list that has been cut short already."""
    if (more := max(total, len(items)) - most) > 0:
        items = [*items[:most], f"{more:,} more"]
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))
