"""Removes anything that could identify a machine, person or job from a tool's output, keeping its layout."""

import hashlib
import os
import re
import uuid
from collections.abc import Mapping

from ci_gpu.devices.common.tables import is_rule, split_at_processes

_PRIVATE_VARIABLE = re.compile(
    r"TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH|HEADERS|PROXY|ENDPOINT|^(HOME|USER|LOGNAME|HOSTNAME)$"
)
# These values identify nobody and appear in ordinary tool output, so they are not removed.
_GENERIC = frozenset(
    ("root", "user", "linux", "ubuntu", "gpu", "npu", "amd", "intel", "true", "false", "none")
)
# A UUID, a long hexadecimal number, or the digits of a ROCm id such as GPU-1a2b.
_ID = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![0-9a-z])0x[0-9a-f]{13,16}\b|(?<=GPU-)[0-9a-f]{4,16}\b(?!-)",
    re.IGNORECASE,
)
_SERIAL = re.compile(r'(?i)^(.*?(?:serial|unique[ _]id|uuid)[\w ]*"?\s*:\s*"?)([\w-]{5,})')
_GAUDI_ID = re.compile(r"\b\w{4}-HL\w+(?:-\w+){3,}")
# A version such as 1.2.3.4 looks like an IP address. The group captures a preceding label that marks a
# version.
_IPV4 = re.compile(
    r'(?i)((?:version|smi|firmware)["\s:]*v?)?(?<![\w.-])\d{1,3}(?:\.\d{1,3}){3}(?![\w-]|\.\d)'
)
_MAC_OR_IPV6 = re.compile(
    r"(?i)\b(?:[0-9a-f]{1,4}:){5,7}[0-9a-f]{1,4}\b|\b[0-9a-f]{1,4}(?::[0-9a-f]{1,4})*::[0-9a-f:]+"
)
_USER_AT_HOST = re.compile(r"[\w.-]{1,64}@[\w.-]+")
# The groups are the leading numbers, the command, and the trailing memory figures.
_PROCESS_ROW = re.compile(
    r"((?:[|\s]|\d+(?:-s\d+)?(?=\s)|/(?=\s)|N/A(?=\s))+)([^|\s].*?)"
    r"([|\s]+(?:\d+ ?(?:[KMG]i?[Bb])?|N/A)(?:\s*\|\s*(?:\d+|NA))*[|\s]*)"
)
# Matches rows with no command to remove, such as the row of a process in another container.
_WITHOUT_COMMAND = re.compile(
    r"(?i)(?:[|\s\d]|N/?A)*|[|\s]*no (running )?process(es)? found( in NPU \d+)?[|\s]*"
)
_MAX_LINE_LENGTH = 400
_DISTINCTIVE_LENGTH = 8  # a value this long does not turn up inside other words by chance
_NO_SERIAL = (0, 2**64 - 1)  # the values that mean "no serial number"


class Scrubber:
    """Replaces the names, secrets, addresses and serial numbers in captured text with stand-ins."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._salt = os.urandom(16)
        host_name = os.uname().nodename
        values = {value for name, value in environ.items() if _PRIVATE_VARIABLE.search(name.upper())}
        values |= {host_name, host_name.partition(".")[0]}
        longest_first = sorted(values, key=len, reverse=True)
        patterns = [_pattern_for(value) for value in longest_first if _is_identifying(value)]
        self._private = re.compile("|".join(patterns) if patterns else "(?!)")  # the latter never matches

    def number(self, serial: int) -> int:
        """Returns a stand-in for a 64-bit serial number.

        The same serial number always gets the same stand-in, so that a replay can still match devices across
        sources.
        """
        if serial in _NO_SERIAL:
            return serial
        digest = hashlib.blake2b(str(serial).encode(), key=self._salt, digest_size=8).digest()
        return int.from_bytes(digest, "big") | 1 << 63

    def text(self, text: str) -> str:
        """Returns a tool's output without anything private."""
        device_lines, process_lines = split_at_processes(text)
        if process_lines:
            text = "\n".join([*device_lines, *_without_commands(process_lines), ""])
        text = self._private.sub("private", text)
        text = _ID.sub(lambda match: self._stand_in_id(match[0]), text)
        # One line of JSON can hold many keys, so split the text and check each key separately.
        parts = re.split(r'(\n|(?<="),)', text)
        text = "".join(_SERIAL.sub(self._replace_serial, part) for part in parts)
        text = _GAUDI_ID.sub(lambda match: self._stand_in_id(match[0]), text)
        text = _IPV4.sub(lambda match: match[0] if match[1] else "192.0.2.1", text)
        text = _MAC_OR_IPV6.sub("2001:db8::1", text)
        return _USER_AT_HOST.sub("user@host", text)

    def _replace_serial(self, match: re.Match[str]) -> str:
        label, serial = match.groups()
        if _ID.search(serial):
            return match[0]  # already replaced above
        return label + self._stand_in_id(serial)

    def _stand_in_id(self, text: str) -> str:
        """Returns a hexadecimal stand-in for a hexadecimal id, and a UUID stand-in for any other id."""
        if re.fullmatch(r"(0x)?[0-9a-fA-F]+", text):
            prefix = "0x" if text.startswith("0x") else ""
            return f"{prefix}{self.number(int(text, 16)):016x}"
        digest = hashlib.blake2b(text.lower().encode(), key=self._salt, digest_size=16).digest()
        return str(uuid.UUID(bytes=digest))


def _is_identifying(value: str) -> bool:
    """Whether a private variable's value is distinctive enough to be worth hiding."""
    if value.isdigit():
        return len(value) >= _DISTINCTIVE_LENGTH
    return len(value) >= 2 and value.lower() not in _GENERIC


def _pattern_for(value: str) -> str:
    """Returns a pattern that finds a long value anywhere, and a short one only as a whole word."""
    if len(value) >= _DISTINCTIVE_LENGTH:
        return re.escape(value)
    return rf"(?<![\w-]){re.escape(value)}(?![\w-])"


def _without_commands(table: list[str]) -> list[str]:
    """Replaces each command in a process table with "process", and drops the rows that it cannot read."""
    first_rule = next((at for at, line in enumerate(table) if is_rule(line)), 0)
    lines = table[: first_rule + 1]
    for line in table[first_rule + 1 :]:
        row = _PROCESS_ROW.fullmatch(line) if len(line) <= _MAX_LINE_LENGTH else None
        if is_rule(line) or _WITHOUT_COMMAND.fullmatch(line):
            lines.append(line)
        elif row:
            lines.append(row[1] + "process".ljust(len(row[2])) + row[3])
    return lines
