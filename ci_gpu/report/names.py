"""How a report writes devices, processes, names, counts and lists in its sentences."""

import re
from collections import Counter

from ci_gpu.model.devices import Process
from ci_gpu.model.plain_text import plain
from ci_gpu.model.units import format_size
from ci_gpu.report.types import Report

SHORT_NAME_CHARACTERS = 160  # for a title or a label, which nobody copies
WHOLE_NAME_CHARACTERS = 2000  # as much as a recording keeps of a test's id
QUOTED_NAME = re.compile(r'("[^"]*"|“[^”]*”)')  # what `quoted` returns
_ELLIPSIS = "..."


def device_labels(report: Report) -> dict[str, str]:
    """Returns a label for each device, such as `GPU 0`, by UUID.

    Labels include the host if there are several hosts, and the UUID if they would otherwise be ambiguous.
    """
    has_several_hosts = len({device.host for device in report.devices}) > 1
    labels = {}
    for device in report.devices:
        labels[device.uuid] = f"GPU {device.index}"
        if has_several_hosts:
            labels[device.uuid] += f" on {word(device.host or '', 40)}"
    uses = Counter(labels.values())
    for uuid, label in labels.items():
        if uses[label] > 1:
            labels[uuid] = f"{label} ({word(uuid, 16)})"
    return labels


def shorten(name: str, most: int = SHORT_NAME_CHARACTERS) -> str:
    """Returns the name as plain text of at most `most` characters.

    The middle is cut out, because test ids usually differ at the end.
    """
    if len(name) > most:
        kept_length = most - len(_ELLIPSIS)
        head_length = kept_length // 3
        tail_length = kept_length - head_length
        name = name[:head_length] + _ELLIPSIS + name[-tail_length:]
    return plain(name)


def whole(name: str) -> str:
    """Returns the name as plain text, uncut if it can be a test's id, so that a reader can copy it."""
    return shorten(name, WHOLE_NAME_CHARACTERS)


def word(name: str, most: int = 20) -> str:
    """Sanitizes a one-word name, such as a host name, so that it can appear in a sentence without quotes."""
    return re.sub(r"[^\w.-]", "?", shorten(name, most), flags=re.ASCII)


def quoted(name: str) -> str:
    """Wraps a whole name in double quotes, by which a format finds the name in a sentence and styles it.

    A name that has straight double quotes of its own gets curly ones, so that it can be copied as it is.
    """
    name = whole(name)
    if '"' not in name:
        return f'"{name}"'
    return "“" + name.replace("”", '"') + "”"


def split_at_names(sentence: str) -> list[str]:
    """Splits a sentence into words and names, by turns. The names have odd indexes, and keep their quotes."""
    return QUOTED_NAME.split(sentence)


def describe_process(process: Process) -> str:
    """A process with all that is known of it, as `"train" (pid 7, user "ci", 6.0 GiB)`."""
    name = f"pid {process.pid}"
    details = []
    if process.name:
        details.append(name)
        name = quoted(process.name)
    if process.user:
        details.append(f"user {quoted(process.user)}")
    if process.memory_bytes:
        details.append(format_size(process.memory_bytes))
    return f"{name} ({', '.join(details)})" if details else name


def count(number: int, noun: str, plural: str = "") -> str:
    """Formats a count, as "1 test" or "1,200 tests". Pass `plural` for an irregular noun."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural}" if plural else f"{number:,} {noun}s"


def cores(number: float | None) -> str:
    """Formats a number of CPU cores, as "0.25 cores". A non-zero value is never shown as 0."""
    if number is None:
        return "unknown"
    if 0 < number < 0.005:
        return "<0.01 cores"
    decimals = 1 if number >= 0.95 else 2
    figure = f"{round(number, decimals):g}"
    return "1 core" if figure == "1" else f"{figure} cores"


def listing(items: list[str], most: int = 3, total: int = 0) -> str:
    """Lists the first `most` items, as "a, b and 5 more". Pass `total` if `items` is already truncated."""
    more = max(total, len(items)) - most
    if more > 0:
        items = [*items[:most], f"{more:,} more"]
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"
