"""Follows the results of tests and commands in printed output, and drops the errors of tests that passed."""

from __future__ import annotations

import re

from .known_errors import Fields
from .sightings import Sightings

# What CTest, GoogleTest, pytest and unittest print about a test.
_STARTED = re.compile(r"^ *Start +\d+: |^\[ RUN +\]|^\d+/\d+ Testing: ")
_PASSED = re.compile(
    r"^Test Passed\.| Passed +[\d.]+ sec|^\[ +OK \]|(?:^| )(?:PASSED|XFAIL)\b|(?:^|\.\.\. )ok$|^OK(?: \(|$)"
    r"|^=* ?\d+ passed(?!.*error).* in [\d.]+s"
)
FAILED = re.compile(r"(?:^| )FAILED\b|^=+ FAILURES|^=+ ERRORS")
_PROGRAM_FAILED = re.compile(
    r"^Test Failed\.|^\[ +FAILED +\]|(?P<output_follows>\*\*\*(?:Failed|Exception|Timeout))"
)
# Buildkite's hooks and GitHub's later steps print after this.
_COMMAND_ENDED = re.compile(
    r"(?P<failed>Error: The command exited with status|##\[error\]Process completed with exit code)"
    "|Error: The command was interrupted by a signal"
)
_END_OF_TESTS = re.compile(r"^\d+% tests passed|^End testing: |^\[=+\] \d+ tests? from .* ran\.")


class PrintedResults:
    """Keeps the errors that belong to no test that passed. At each result, it has the sightings judged."""

    def __init__(self, sightings: Sightings) -> None:
        self._sightings = sightings
        self._of_failed_tests: list[Fields] = []
        self._undecided: list[Fields] = []  # errors since the last test's result
        self._follows_failed_test = False  # some runners print a test's output after its result
        self._follows_failed_program = False  # whether that test is a program, as each of CTest's is
        self._is_among_native_tests = False  # whether CTest or GoogleTest is running its tests

    def add(self, error: Fields) -> None:
        """Adds an error to the test whose output this is."""
        if self._is_among_native_tests:
            error["is_in_failed_test"] = True  # the errors of a test that passes are dropped
        errors = self._of_failed_tests if self._follows_failed_test else self._undecided
        errors.append(error)

    def follow(self, line: str) -> bool:
        """Takes in the next line. Returns whether it ends the output of a test or a command."""
        failed = _PROGRAM_FAILED.search(line)
        ended = _COMMAND_ENDED.search(line)
        if failed or FAILED.search(line):
            self._of_failed_tests += self._undecided
            self._undecided = []
            self._follows_failed_test = True
            if not failed:
                return False  # The report to come says what failed the test.
        elif _PASSED.search(line):
            self._undecided = []
            self._follows_failed_test = False
        elif _STARTED.search(line):
            self._is_among_native_tests = True
            self._follows_failed_test = False
        elif _END_OF_TESTS.match(line):
            self._is_among_native_tests = False
        elif not ended:
            return False
        has_failed = bool(failed or (ended and ended["failed"]))
        self._sightings.settle(has_failed=has_failed or self._follows_failed_program)
        self._follows_failed_program = bool(failed and failed["output_follows"])
        return True

    def finish(self, *, has_failed: bool) -> list[Fields]:
        """Ends the output, and returns its errors."""
        self._sightings.settle(has_failed=has_failed or self._follows_failed_program)
        return self._of_failed_tests + self._undecided
