"""Sorts the output of `ctest --verbose` by test."""

from __future__ import annotations

import re

# `ctest --verbose` starts each line of a test with the test's number.
_CTEST_NUMBER = re.compile(r"(\d+): ")
_CTEST_RESULT = re.compile(r"Test +#(\d+): ")


def by_ctest_test(lines: list[str]) -> list[str]:
    """Moves each line that `ctest --verbose` has numbered to just before its test's result.

    The lines of tests that ran side by side are mixed.
    """
    numbers = {found[1] for found in map(_CTEST_RESULT.search, lines) if found}
    waiting: dict[str, list[str]] = {}
    ordered = []
    for line in lines:
        numbered = _CTEST_NUMBER.match(line)
        if numbered and numbered[1] in numbers:
            waiting.setdefault(numbered[1], []).append(line[numbered.end() :])
            continue
        result = _CTEST_RESULT.search(line)
        if result and result[1] in waiting:
            ordered += [f"Start {result[1]}: ", *waiting.pop(result[1])]
        ordered.append(line)
    return ordered
