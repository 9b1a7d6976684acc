"""Tells a text that reports a known error from a text that only speaks of one.

Each function takes one line, and the position at which the known error's words begin.
"""

from __future__ import annotations

import re

# Exceptions of these classes repeat a name or a value that they were given. No framework reports with them.
_QUOTING_CLASS = re.compile(
    r"\b(?:Assertion|Attribute|Index|Key|Lookup|Name|NotImplemented|Syntax|Type|Value)Error:"
)
# Only vLLM and JAX report a lack of memory with ValueError.
_AS_VALUE_ERROR = re.compile(
    "less than desired GPU memory utilization|No available memory for the cache|RESOURCE_EXHAUSTED: "
)
_EXPECTATION = re.compile(
    r"(?i)\b(?:expect|should|missing|pattern|regex|(?:not|n't) (?:raise|match|contain))"
)
_DENIAL = re.compile(r"(?i)[^.:;,]*\b(?:(?:not|never) (?:raised|seen|found|logged|in)\b|expected|missing)")
_CLOSED_QUOTATION = re.compile(r"""(?<!\w)[rfb]?(?:'[^']*'|"[^"]*"|`[^`']*[`'])""")
_OPENING_QUOTE = re.compile(r"""(?<!\w)[rfb]?['"`]""")
# vLLM, GoogleTest, nccl-tests and `repr` pass on a whole error in quotes.
_PASSED_ON = re.compile(r"""(?:with error |with description |Test (?:CUDA|NCCL) failure \S+ |Error\()['"]""")
# So do h5py, libraries in Rust and servers that answer in JSON, in a field.
_MESSAGE_FIELD = re.compile(r"""\bmessage['"]? ?[:=] ?['"]$""")
_CLAUSE_START = re.compile(r"""^|[:.,;!)\]] +| - |[('"]|<\w+\.""")
# What a framework puts before the known words, within their clause.
_LEAD_IN = re.compile(
    r"(?i)(?:an|the|the provided|(?:all )?CUDA-capable|Allocation on device \d+|process \d+|Ranks? \d+|\d+"
    r"|(?:Free memory on device |on startup )?is|unable to \w+ (?:to )?file|.* dataloader's"
    r"|This might be caused by|.*\bfailed with(?: error)?)? *$"
)


def is_quotation(line: str, position: int) -> bool:
    """Whether the words are in quotes, or are what a check looked for."""
    before = line[:position]
    words = line[position:]
    if _QUOTING_CLASS.search(before) and not _AS_VALUE_ERROR.match(words):
        return True
    if speaks_of_expectation(before) or _DENIAL.match(words):
        return True
    if _MESSAGE_FIELD.search(before):
        return False
    unclosed = _CLOSED_QUOTATION.sub("", before)
    return _OPENING_QUOTE.search(_PASSED_ON.sub("", unclosed)) is not None


def speaks_of_expectation(line: str) -> bool:
    """Whether a line is the complaint of a check, so that any error after it is the check's subject."""
    return _EXPECTATION.search(line) is not None


def is_worded_like_framework(line: str, position: int) -> bool:
    """Whether the words open their clause as in a framework's message, not within another sentence."""
    clause = _CLAUSE_START.split(line[:position])[-1]
    return _LEAD_IN.match(clause) is not None
