"""Turns the text of a setting into its value.

Each parser raises UserError for bad text. The message says what was expected.
"""

import os
from collections.abc import Callable

from ci_gpu.model.errors import UserError
from ci_gpu.model.findings import FINDING_LEVELS
from ci_gpu.model.units import KIB, parse_duration_s, parse_size_bytes

WORDS_FOR_OFF = ("0", "off", "false", "no")
_LEAST_TRACE_BUDGET_BYTES = 16 * KIB  # with less, each sample would start a new trace
_LONGEST_JOB_NAME = 1024


def duration_between(least_s: float, most_s: float, range_in_words: str) -> Callable[[str], float]:
    """Returns a duration parser that rejects values outside a range."""

    def parse(text: str) -> float:
        seconds = parse_duration_s(text)
        if not least_s <= seconds <= most_s:
            raise UserError(f"expected a duration from {range_in_words}")
        return seconds

    return parse


def allowing_off(parse_number: Callable[[str], float]) -> Callable[[str], float]:
    """Returns a parser that also accepts words such as "off" and "none", and parses them as 0."""

    def parse(text: str) -> float:
        if text.lower() in (*WORDS_FOR_OFF, "none"):
            return 0
        return parse_number(text)

    return parse


def one_of(*choices: str, **synonyms: str) -> Callable[[str], str]:
    """Returns a case-insensitive parser for one of `choices`. `synonyms` maps other words to a choice."""

    def parse(text: str) -> str:
        word = text.lower().replace("_", "-")
        choice = synonyms.get(word, word)
        if choice not in choices:
            raise UserError("expected " + " or ".join(choices))
        return choice

    return parse


def parse_words(text: str) -> tuple[str, ...]:
    """Splits a list at its commas and spaces."""
    return tuple(text.replace(",", " ").split())


def parse_sources(text: str) -> tuple[str, ...]:
    """Parses a list of the names of sources."""
    names = parse_words(text.lower().replace("_", "-"))
    # A run is labelled as either simulated or real, so the two kinds of source cannot be mixed.
    if "simulated" in names and set(names) != {"simulated"}:
        raise UserError("expected simulated alone, or only real sources")
    return names


def parse_trace_budget_bytes(text: str) -> int:
    """Parses the maximum size of one trace. 0 means no limit."""
    size_bytes = parse_size_bytes(text)
    if 0 < size_bytes < _LEAST_TRACE_BUDGET_BYTES:
        raise UserError("expected a size of at least 16KiB, or none")
    return size_bytes


def parse_path(text: str) -> str:
    """Makes a path absolute, so that it means the same in a process with another working directory."""
    return os.path.abspath(os.path.expanduser(text))


def parse_patterns(text: str) -> tuple[str, ...]:
    """Splits a list of glob patterns at its commas and line ends, and makes each pattern absolute."""
    import glob

    folder = glob.escape(os.getcwd())
    patterns = [pattern.strip() for pattern in text.replace(",", "\n").splitlines()]
    return tuple(os.path.join(folder, os.path.expanduser(pattern)) for pattern in patterns if pattern)


def parse_job_name(text: str) -> str:
    """Truncates a long name, and replaces any character that cannot be encoded as UTF-8."""
    return text[:_LONGEST_JOB_NAME].encode(errors="replace").decode()


def parse_baseline_path(text: str) -> str | None:
    """Parses the path of a baseline. A word such as "off" gives None."""
    if text.lower() == "true":
        raise UserError("expected a file; true is for the GitHub Action")
    if text.lower() in WORDS_FOR_OFF:
        return None
    return parse_path(text)


def parse_device_sizes(text: str) -> tuple[tuple[str, int], ...]:
    """Parses a list such as "L4=22GiB,40GiB" into (label, bytes) pairs.

    An entry without a label uses the text of its size as the label.
    """
    sizes = []
    for entry in text.split(","):
        if not entry.strip():
            continue
        label, _, size = entry.rpartition("=")
        if not label.strip():
            label = size
        sizes.append((label.strip(), parse_size_bytes(size)))
    return tuple(sizes)


def parse_failure_status(text: str) -> int:
    """Parses an exit status other than 0."""
    if not text.isdecimal() or not 1 <= int(text) <= 255:
        raise UserError("expected an exit status from 1 to 255")
    return int(text)


def split_finding_codes(text: str) -> tuple[str, ...]:
    """Splits a list of finding codes, without validating them. "Near-OOM" becomes "near_oom"."""
    return parse_words(text.lower().replace("-", "_"))


def parse_finding_codes(text: str) -> tuple[str, ...]:
    """Parses a list of finding codes. Rejects an empty list and unknown codes."""
    codes = split_finding_codes(text)
    if not codes:
        raise _no_such_finding("")
    for code in codes:
        if code not in FINDING_LEVELS:
            raise _no_such_finding(code)
    return codes


def _no_such_finding(code: str) -> UserError:
    return UserError(f"there is no finding {code!r}; the codes are {', '.join(FINDING_LEVELS)}")
