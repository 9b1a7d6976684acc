"""Finds known errors in printed output: a log, or what a test or a subprocess printed.

Output also holds errors that caused nothing. These are passed over: the output of a test that passed, quoted
source code, warnings, the texts of assertions, and errors after which a program tried again. `sightings.py`
judges the rest.
"""

from __future__ import annotations

import re

from .ctest_order import by_ctest_test
from .known_errors import BROKEN_TRANSFER, DOWNLOAD_FUNCTION, LOGGED_BY_CHILD, Fields, fields_of, locate
from .last_lines import is_aftermath
from .other_processes import LOST_PEER
from .quotations import is_quotation
from .sightings import Form, Sighting, Sightings
from .symptoms import SYMPTOMS

_MAX_LINES = 50_000
_MAX_LINE_CHARACTERS = 2000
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
_FAILED = re.compile(r"(?:^| )FAILED\b|^=+ FAILURES|^=+ ERRORS")
_PROGRAM_FAILED = re.compile(
    r"^Test Failed\.|^\[ +FAILED +\]|(?P<output_follows>\*\*\*(?:Failed|Exception|Timeout))"
)
# Buildkite's hooks and GitHub's later steps print after this.
_COMMAND_ENDED = re.compile(
    r"(?P<failed>Error: The command exited with status|##\[error\]Process completed with exit code)"
    "|Error: The command was interrupted by a signal"
)
_END_OF_TESTS = re.compile(r"^\d+% tests passed|^End testing: |^\[=+\] \d+ tests? from .* ran\.")

# The traceback of an error that nothing caught starts at the outermost frame of a process or a thread.
_TRACEBACK = "Traceback (most recent call last):"
_OUTERMOST_FRAMES = {
    Form.LAST_WORDS: re.compile(r", in (?:<module>|_bootstrap_inner)$"),
    Form.DEATH: re.compile(r", in (?:_run_module_as_main|_bootstrap)$"),  # no job's handler is this far out
}
_LOGGED_BY_CHILD = re.compile(LOGGED_BY_CHILD)
_REPORTED_ERROR = re.compile(r"^ERROR: \w+ \(|terminated with the following error")
# After these, an exception's message goes on with the error behind it: NCCL's, or that of a loader's worker.
_INNER_ERROR = re.compile(r"Last error:$|Original Traceback \(")
_EXCEPTION = re.compile(r"(?:^|[\s:])(?:\w+\.)*\w*(?:Error|Exception)(?::|$)")
# These errors lack an address, so only their traceback can show that they were a download's.
_FAILED_REQUEST = re.compile(rf"HTTP Error [45]\d\d|\b[45]\d\d (?:Client|Server) Error|{BROKEN_TRANSFER}")
_DOWNLOAD_FRAME = re.compile(rf", in (?:{DOWNLOAD_FUNCTION})$")
_PYTEST_EXCEPTION = re.compile(r"E {2,}\S")
_PYTEST_ASSERTION = re.compile(r"E {2,}(?:assert |AssertionError|Failed: )")
_PYTEST_STATUS = re.compile(r"E .*\.(?:returncode|exitcode)$")
# The words with which native code reports an error, by what they prove. llama.cpp can get over its own.
_NATIVE_FORMS = {
    Form.REPORT: re.compile(r"C\+\+ exception with description"),
    Form.DEATH: re.compile(
        r"what\(\):|GPU Hang|Memory access fault|\] Assertion|Watchdog caught|Received a dump signal"
        r"|^CUDA error: .*\n.*current device: "
    ),
    Form.LAST_WORDS: re.compile("Malloc failed"),
}

# These are looked for in the part of a line before the error's words.
_NOT_AN_ERROR = re.compile(
    r"(?i:\bwarn|\bexpect|\bcaught\b(?! \w+Error in)|\bignor|\bskip|\bxfail)|AssertionError"
    r"|Warning\b|\[W\d* |^W\d{4} "
    r"|^[E>]? *(?:assert|self\.assert|raise|except|#) "
    r"""|[(=\[,] ?[rfb]*(?:"[^"]*|'[^']*)$|^ *[rfb]*["']"""
)
_WENT_ON = re.compile(r"(?i)\bretrying\b|\bwill retry|\btrying (?:again|port|another)|\bfall(?:ing|s)? ?back")


def find_errors(
    output: str, *, has_failed: bool = False, is_report: bool = False, has_victim: bool = False
) -> list[Fields]:
    """The known errors in the output, in order, without repeats.

    An error has `may_be_caught` set unless the output shows that a program ended on it. `has_failed` says
    that the output is all of one program, which failed. `is_report` says that it is a library's report of
    another process's failure, so that its tracebacks are of errors that nothing caught. `has_victim` says
    that a client has failed at the output's end, because a process was gone.
    """
    lines = [line[:_MAX_LINE_CHARACTERS] for line in _COLOUR.sub("", output).splitlines()[-_MAX_LINES:]]
    text = "\n".join(lines)
    if locate(text) is None and not _FAILED_REQUEST.search(text):
        return []  # the usual case, which is quicker to rule out at once
    lines = by_ctest_test(lines)
    reader = _Reader(Form.DEATH if is_report else Form.MENTION)
    for index, line in enumerate(lines):
        reader.read(line, lines[index : index + _DETAIL_LINES])
    distinct: dict[object, Fields] = {}
    for error in reader.finish(has_failed=has_failed, has_victim=has_victim):
        key = tuple(map(error.get, ("failure", "rank", "is_in_failed_test")))
        if key in distinct and "may_be_caught" in distinct[key]:
            del distinct[key]  # The later error may be the one that the program ended on.
        distinct.setdefault(key, error)
    return list(distinct.values())


def _is_ordinary_output(line: str) -> bool:
    """Whether a line shows that the program has gone on after any error before it."""
    if _WENT_ON.search(line):
        return True
    return not is_aftermath(line) and not _FAILED.search(line)


class _Reader:
    """Reads output a line at a time, following the tests and tracebacks in it.

    Each error gets a `Form`, which says how much its printing proves. Three `_follow_*` methods keep track of
    what surrounds a line: a test's output, a traceback, and pytest's report of a failure.
    """

    def __init__(self, least_form: Form) -> None:
        """`least_form` is the form of an exception of which the output proves no more."""
        self._least_form = least_form
        self._sightings = Sightings()
        # For `_follow_tests`.
        self._of_failed_tests: list[Fields] = []
        self._undecided: list[Fields] = []  # errors since the last test's result
        self._follows_failed_test = False  # some runners print a test's output after its result
        self._follows_failed_program = False  # whether that test is a program, as each of CTest's is
        self._is_among_native_tests = False  # whether CTest or GoogleTest is running its tests
        # For `_follow_traceback`.
        self._form = least_form  # of the exception whose traceback is open
        self._last_form = least_form  # of the last exception
        self._last_chain: list[Sighting] = []  # the known errors among the last exception and its causes
        self._causes: list[Sighting] = []  # those of the exception whose traceback is open
        self._expects_first_frame = False
        self._is_in_traceback = False
        self._is_in_finalizer = False  # whether the open traceback is of `__del__` or `atexit`
        self._is_in_download = False  # whether the open traceback goes through a function that downloads
        # For `_follow_pytest`.
        self._is_in_assertion = False  # whether the line continues the text of one of pytest's assertions
        # Whether pytest has shown the reported test's error, and whether that is about another process.
        self._has_pytest_error = False
        self._has_pytest_lost_peer = False
        self._torchrun_rank: int | None = None  # the rank of the open entry in torchrun's summary

    def finish(self, *, has_failed: bool, has_victim: bool) -> list[Fields]:
        """Ends the output, and returns its errors."""
        if has_victim:
            self._sightings.note_failed_client()
        self._sightings.settle(has_failed=has_failed or self._follows_failed_program)
        return self._of_failed_tests + self._undecided

    def read(self, line: str, details: list[str]) -> None:
        """Reads one line. `details` is that line and the next few."""
        if line.startswith("Exception ignored ") or self._is_in_finalizer:
            self._is_in_finalizer = line.startswith(("Exception ignored ", _TRACEBACK, " "))
            return
        self._follow_traceback(line)
        self._follow_pytest(line)
        if entry := _TORCHRUN_RANK.match(line):
            self._torchrun_rank = int(entry[1])
        is_exception = _EXCEPTION.search(line) is not None and not line.startswith("  ")
        text = "\n".join(details)
        error = self._error_in(line, text)
        if is_exception or _PYTEST_ASSERTION.match(line):
            self._end_exception(line, error, text)
        elif error:
            self._add(error, self._form_of(error, line, text), line)
        ends_test = self._follow_tests(line)
        if ends_test or error or self._is_in_traceback:
            return
        if _is_ordinary_output(line):
            self._sightings.line_count += 1

    def _end_exception(self, line: str, error: Fields | None, details: str) -> None:
        """Takes in the last line of a traceback."""
        form = Form.REPORT if _PYTEST_EXCEPTION.match(line) else self._form
        causes = [] if "AssertionError" in line else self._causes
        is_victim = error["failure"] in SYMPTOMS if error else LOST_PEER.search(line) is not None
        if form > Form.MENTION and not is_victim:
            # A kernel's fault comes before the exception that reports it, and may have another kind.
            self._sightings.note_other_failure(causes, Form.DEATH if error else Form.REPORT)
        elif form > Form.MENTION and not error:
            self._sightings.note_victim(logs_its_cause=False)
        self._last_chain = list(causes)
        own_line_count = 1 if error is None else 0  # `read` counts this line as ordinary unless it is known
        for cause in causes:
            cause.form = form
            cause.line_count = self._sightings.line_count + own_line_count
        if error:
            self._last_chain.append(self._add(error, self._form_of(error, line, details, form), line))
        self._causes = []
        self._last_form = form
        self._form = self._least_form
        self._is_in_traceback = False
        self._is_in_download = False

    def _form_of(self, error: Fields, line: str, details: str, form: Form | None = None) -> Form:
        """What the printing of an error proves. `form` is that of its traceback, if it ends one."""
        if form is None:
            form = Form.MENTION if self._is_in_traceback or self._form == self._least_form else self._form
        for native_form, words in _NATIVE_FORMS.items():
            if words.search(line) or words.match(details):
                form = max(form, native_form)
        if error["failure"] in ("signal", "killed"):
            form = max(form, Form.DEATH)
        if form == Form.MENTION:
            return form
        is_captured_output = self._has_pytest_error and not line.startswith("E ")
        if is_captured_output:
            return Form.REPORT if self._has_pytest_lost_peer else Form.MENTION
        return Form.REPORT if "rank" in error else form

    def _add(self, error: Fields, form: Form, line: str) -> Sighting:
        logs_its_cause = _LOGGED_BY_CHILD.search(line) is not None
        if error["failure"] in SYMPTOMS and (form > Form.MENTION or logs_its_cause):
            self._sightings.note_victim(logs_its_cause=logs_its_cause)
            form = max(form, Form.DEATH)
        if self._is_among_native_tests:
            error["is_in_failed_test"] = True  # the errors of a test that passes are dropped
        errors = self._of_failed_tests if self._follows_failed_test else self._undecided
        errors.append(error)
        return self._sightings.add(error, form)

    def _follow_traceback(self, line: str) -> None:
        if _DOWNLOAD_FRAME.search(line):
            self._is_in_download = True
        if _INNER_ERROR.search(line):
            self._form = self._last_form
        if _REPORTED_ERROR.search(line):
            self._form = Form.REPORT
        elif line.endswith(_TRACEBACK):
            self._expects_first_frame = True
            self._is_in_traceback = True
        elif self._expects_first_frame:
            self._expects_first_frame = False
            for form, frame in _OUTERMOST_FRAMES.items():
                if frame.search(line):
                    self._form = max(self._form, form)
        elif "the above exception" in line.lower():
            self._follow_chain(is_cause="direct cause" in line)

    def _follow_chain(self, *, is_cause: bool) -> None:
        """The last exception was caught, so it counts only as the cause of the next."""
        for sighting in self._last_chain:
            sighting.form = Form.MENTION
        if is_cause:
            self._causes = self._last_chain
        if self._last_form == Form.REPORT:
            self._form = Form.REPORT

    def _follow_pytest(self, line: str) -> None:
        if _PYTEST_ASSERTION.match(line):
            self._is_in_assertion = True
        elif not line.startswith("E "):
            self._is_in_assertion = False
        if _PYTEST_EXCEPTION.match(line):
            self._has_pytest_error = True
            self._has_pytest_lost_peer |= bool(LOST_PEER.search(line) or _PYTEST_STATUS.match(line))
        elif line.startswith(("___", "===")):  # the next heading
            self._has_pytest_error = False
            self._has_pytest_lost_peer = False

    def _follow_tests(self, line: str) -> bool:
        """Returns whether the line ends the output of a test or a command."""
        failed = _PROGRAM_FAILED.search(line)
        ended = _COMMAND_ENDED.search(line)
        if failed or _FAILED.search(line):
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

    def _error_in(self, line: str, details: str) -> Fields | None:
        located = locate(line)
        if located and is_quotation(line, located[1]):
            return None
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
        return error
