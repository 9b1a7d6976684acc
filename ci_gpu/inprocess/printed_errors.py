"""Finds known errors in printed output: a log, or what a test or a subprocess printed.

Output also holds errors that caused nothing. These are passed over: the output of a test that passed, quoted
source code, warnings, the texts of assertions, and errors after which a program tried again.
"""

from __future__ import annotations

import re
from collections import deque

from .known_errors import BROKEN_TRANSFER, DOWNLOAD_FUNCTION, Fields, fields_of, locate
from .symptoms import SYMPTOMS

_MAX_LINES = 50_000
_MAX_LINE_CHARACTERS = 2000
# A program that prints this many more lines after an error, tracebacks aside, has got over the error.
_WENT_ON_LINES = 50
_DETAIL_LINES = 5  # an error's numbers may be on the lines that follow
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\x1b_[^\x07]*\x07")
_RANK = re.compile(r"\[[Rr]ank ?(\d{1,6})\]| Rank (\d{1,6})\]|\b[Pp]rocess (\d{1,6}) terminated with")
_TORCHRUN_RANK = re.compile(r"^ +rank +: (\d{1,6}) \(local_rank")

# What CTest, GoogleTest, pytest and unittest print about a test.
_STARTED = re.compile(r"^ *Start +\d+: |^\[ RUN +\]|^\d+/\d+ Testing: ")
_PASSED = re.compile(
    r"^Test Passed\.| Passed +[\d.]+ sec|^\[ +OK \]|(?:^| )(?:PASSED|XFAIL)\b|(?:^|\.\.\. )ok$|^OK(?: \(|$)"
    r"|^=* ?\d+ passed(?!.*error).* in [\d.]+s"
)
_FAILED = re.compile(
    r"^Test Failed\.|\*\*\*(?:Failed|Exception|Timeout)|(?:^| )FAILED\b|^=+ FAILURES|^=+ ERRORS"
)
_END_OF_TESTS = re.compile(r"^\d+% tests passed|^End testing: |^\[=+\] \d+ tests? from .* ran\.")
# `ctest --verbose` starts each line of a test with the test's number.
_CTEST_NUMBER = re.compile(r"(\d+): ")
_CTEST_RESULT = re.compile(r"Test +#(\d+): ")

# The traceback of an error that nothing caught starts at the outermost frame of a process or a thread.
_TRACEBACK = "Traceback (most recent call last):"
_OUTERMOST_FRAME = re.compile(r", in (?:<module>|_run_module_as_main|_bootstrap|_bootstrap_inner)$")
_REPORTED_ERROR = re.compile(r"^ERROR: \w+ \(|terminated with the following error")
_EXCEPTION = re.compile(r"(?:^|[\s:])(?:\w+\.)*\w*(?:Error|Exception)(?::|$)")
# These errors lack an address, so only their traceback can show that they were a download's.
_FAILED_REQUEST = re.compile(rf"HTTP Error [45]\d\d|\b[45]\d\d (?:Client|Server) Error|{BROKEN_TRANSFER}")
_DOWNLOAD_FRAME = re.compile(rf", in (?:{DOWNLOAD_FUNCTION})$")
_PYTEST_EXCEPTION = re.compile(r"E {2,}\S")
_PYTEST_ASSERTION = re.compile(r"E {2,}(?:assert |AssertionError|Failed: )")
# The words of native code that gives up.
_NATIVE_FAILURE = re.compile(
    r"what\(\):|GPU Hang|Memory access fault|Malloc failed|\] Assertion|Watchdog caught|Fatal Python error"
    r"|\*\*\*|core dumped|^CUDA error: .*\n.*current device: "
)

# These are looked for in the part of a line before the error's words.
_NOT_AN_ERROR = re.compile(
    r"(?i:\bwarn|\bexpect|\bcaught\b(?! \w+Error in)|\bignor|\bskip|\bxfail)|AssertionError"
    r"|Warning\b|\[W\d* |^W\d{4} "
    r"|^[E>]? *(?:assert|self\.assert|raise|except|#) "
    r"""|[(=\[,] ?[rfb]*(?:"[^"]*|'[^']*)$|^ *[rfb]*["']"""
)
_WENT_ON = re.compile(r"(?i)\bretrying\b|\bwill retry|\btrying (?:again|port|another)|\bfall(?:ing|s)? ?back")


def find_errors(output: str) -> list[Fields]:
    """The known errors in the output, in order, without repeats.

    An error that the program may have caught has `may_be_caught` set. Such an error is left out if the
    program went on to another exception.
    """
    lines = [line[:_MAX_LINE_CHARACTERS] for line in _COLOUR.sub("", output).splitlines()[-_MAX_LINES:]]
    text = "\n".join(lines)
    if locate(text) is None and not _FAILED_REQUEST.search(text):
        return []  # the usual case, which is quicker to rule out at once
    lines = _by_ctest_test(lines)
    reader = _Reader()
    for index, line in enumerate(lines):
        reader.read(line, lines[index : index + _DETAIL_LINES])
    distinct: dict[object, Fields] = {}
    for error in reader.errors():
        key = tuple(map(error.get, ("failure", "rank", "may_be_caught", "is_in_failed_test")))
        distinct.setdefault(key, error)
    return list(distinct.values())


def _by_ctest_test(lines: list[str]) -> list[str]:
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


class _Reader:
    """Reads output a line at a time, following the tests and tracebacks in it."""

    def __init__(self) -> None:
        self._of_failed_tests: list[Fields] = []
        self._undecided: list[Fields] = []  # errors since the last test's result
        self._follows_failed_test = False  # some runners print a test's output after its result
        self._is_among_native_tests = False  # whether CTest or GoogleTest is running its tests
        self._is_uncaught = False  # whether the open traceback is of an error that nothing caught
        self._expects_first_frame = False
        self._is_in_traceback = False
        self._is_in_download = False  # whether the open traceback goes through a function that downloads
        self._plain_lines = 0  # the lines so far, without those of tracebacks
        # The errors that the running program may yet get over, each after the line by which it has.
        self._doubts: deque[tuple[int, Fields]] = deque()
        self._is_in_assertion = False  # whether the line continues the text of one of pytest's assertions
        self._has_pytest_error = (
            False  # whether pytest has shown the error of the test that is being reported
        )
        self._torchrun_rank: int | None = None  # the rank of the open entry in torchrun's summary

    def errors(self) -> list[Fields]:
        """The errors so far."""
        return [error for error in self._of_failed_tests + self._undecided if error]

    def read(self, line: str, details: list[str]) -> None:
        """Reads one line. `details` is that line and the next few."""
        self._follow_traceback(line)
        self._follow_pytest(line)
        if entry := _TORCHRUN_RANK.match(line):
            self._torchrun_rank = int(entry[1])
        is_exception = _EXCEPTION.search(line) is not None and not line.startswith("  ")
        error = self._error_in(line, "\n".join(details), is_exception=is_exception)
        if error:
            if self._is_among_native_tests:
                error["is_in_failed_test"] = True  # the errors of a test that passes are dropped
            errors = self._of_failed_tests if self._follows_failed_test else self._undecided
            errors.append(error)
            self._doubt(error)
        elif is_exception and self._is_fatal_exception(line):
            self._forget_caught_errors()
        if is_exception:
            self._is_uncaught = False
            self._is_in_traceback = False
            self._is_in_download = False
        self._follow_tests(line)
        self._follow_progress(line)

    def _doubt(self, error: Fields) -> None:
        if "may_be_caught" in error:
            self._doubts.append((self._plain_lines + _WENT_ON_LINES, error))
        elif error["failure"] in SYMPTOMS:
            self._doubts.clear()  # a process has ended

    def _follow_progress(self, line: str) -> None:
        """Empties each error that the program has got over."""
        if self._is_in_traceback or not line[:1].strip() or line.startswith(("frame #", "#")):
            return
        self._plain_lines += 1
        while self._doubts and self._doubts[0][0] < self._plain_lines:
            _, error = self._doubts.popleft()
            if "may_be_caught" in error:
                error.clear()

    def _follow_traceback(self, line: str) -> None:
        if _DOWNLOAD_FRAME.search(line):
            self._is_in_download = True
        if _REPORTED_ERROR.search(line):
            self._is_uncaught = True
        elif line.endswith(_TRACEBACK):
            self._expects_first_frame = True
            self._is_in_traceback = True
        elif self._expects_first_frame:
            self._expects_first_frame = False
            self._is_uncaught |= _OUTERMOST_FRAME.search(line) is not None
        elif line.endswith("was the direct cause of the following exception:"):
            for error in self.errors()[-1:]:
                error.pop("may_be_caught", None)

    def _follow_pytest(self, line: str) -> None:
        if _PYTEST_ASSERTION.match(line):
            self._is_in_assertion = True
        elif not line.startswith("E "):
            self._is_in_assertion = False
        if _PYTEST_EXCEPTION.match(line):
            self._has_pytest_error = True
        elif line.startswith(("___", "===")):  # the next heading
            self._has_pytest_error = False

    def _follow_tests(self, line: str) -> None:
        if _END_OF_TESTS.match(line):
            self._is_among_native_tests = False
        if _FAILED.search(line):
            self._of_failed_tests += self._undecided
            self._undecided = []
            self._follows_failed_test = True
        elif _PASSED.search(line):
            self._undecided = []
            self._follows_failed_test = False
        elif _STARTED.search(line):
            self._is_among_native_tests = True
            self._follows_failed_test = False
        else:
            return
        self._doubts.clear()  # the lines to come are another program's

    def _is_fatal_exception(self, line: str) -> bool:
        return self._is_uncaught or _PYTEST_EXCEPTION.match(line) is not None

    def _forget_caught_errors(self) -> None:
        self._undecided = [error for error in self._undecided if "may_be_caught" not in error]

    def _error_in(self, line: str, details: str, *, is_exception: bool) -> Fields | None:
        located = locate(line)
        if located is None and self._is_in_download and (request := _FAILED_REQUEST.search(line)):
            located = ("download", request.start())
        if located is None or self._is_in_assertion:
            return None
        kind, position = located
        if _NOT_AN_ERROR.search(line[:position]) or _WENT_ON.search(line):
            return None
        error = fields_of(kind, details if kind == "out_of_memory" else line)
        if rank := _RANK.search(line):
            error["rank"] = int(next(filter(None, rank.groups())))
        elif kind in SYMPTOMS and self._torchrun_rank is not None:
            error["rank"] = self._torchrun_rank
        is_fatal = is_exception and self._is_fatal_exception(line)
        is_native = _NATIVE_FAILURE.search(line) or _NATIVE_FAILURE.match(details)
        if is_fatal or is_native or kind in SYMPTOMS:
            return error
        return None if self._has_pytest_error else {**error, "may_be_caught": True}
