"""Finds known errors in printed output: a log, or what a test or a subprocess printed.

Output also holds errors that caused nothing. These are passed over: the output of a test that passed, quoted
source code, warnings, the texts of assertions, and errors after which a program tried again. `sightings.py`
judges the rest.
"""

from __future__ import annotations

import re

from .ctest_order import by_ctest_test
from .known_errors import BROKEN_TRANSFER, LOGGED_BY_CHILD, Fields, fields_of, locate
from .last_lines import is_aftermath
from .other_processes import LOST_PEER
from .printed_results import FAILED, PrintedResults
from .printed_tracebacks import PYTEST_ASSERTION, PYTEST_EXCEPTION, PrintedTraceback, PytestSection
from .quotations import is_quotation
from .sightings import Form, Judge, Sighting, Sightings
from .symptoms import SYMPTOMS

_MAX_LINES = 50_000
_MAX_LINE_CHARACTERS = 2000
_DETAIL_LINES = 5  # an error's numbers may be on the lines that follow
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\x1b_[^\x07]*\x07")
_RANK = re.compile(r"\[[Rr]ank ?(\d{1,6})\]| Rank (\d{1,6})\]|\b[Pp]rocess (\d{1,6}) terminated with")
_TORCHRUN_RANK = re.compile(r"^ +rank +: (\d{1,6}) \(local_rank")

_LOGGED_BY_CHILD = re.compile(LOGGED_BY_CHILD)
_EXCEPTION = re.compile(r"(?:^|[\s:])(?:\w+\.)*\w*(?:Error|Exception)(?::|$)")
# These errors lack an address, so only their traceback can show that they were a download's.
_FAILED_REQUEST = re.compile(rf"HTTP Error [45]\d\d|\b[45]\d\d (?:Client|Server) Error|{BROKEN_TRANSFER}")
# NCCL only warns of an error, also of one that nccl-tests then ends on without naming it.
_FATAL_WARNING = r"(?:.*NCCL (?:WARN|INFO) .*\n+)+.*Test NCCL failure "
_IS_FATAL_WARNING = re.compile(_FATAL_WARNING)
# The words with which native code reports an error, by what they prove. llama.cpp can get over its own.
_NATIVE_FORMS = {
    Form.REPORT: re.compile(r"C\+\+ exception with description"),
    Form.DEATH: re.compile(
        r"what\(\):|GPU Hang|Memory access fault|\] Assertion|Watchdog caught|Received a dump signal"
        r"|^CUDA error: .*\n.*current device: "
        rf"|Test (?:CUDA|NCCL) failure |^{_FATAL_WARNING}"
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
    output: str,
    *,
    has_failed: bool = False,
    is_report: bool = False,
    has_victim: bool = False,
    judge: Judge | None = None,
) -> list[Fields]:
    """The known errors in the output, in order, without repeats.

    An error has `may_be_caught` set unless the output shows that a program ended on it. `has_failed` says
    that the output is all of one program, which failed. `is_report` says that it is a library's report of
    another process's failure, so that its tracebacks are of errors that nothing caught. `has_victim` says
    that a client has failed at the output's end, because a process was gone. `judge` is asked about each
    error that a program has ended on.
    """
    lines = [line[:_MAX_LINE_CHARACTERS] for line in _COLOUR.sub("", output).splitlines()[-_MAX_LINES:]]
    text = "\n".join(lines)
    if locate(text) is None and not _FAILED_REQUEST.search(text):
        return []  # the usual case, which is quicker to rule out at once
    lines = by_ctest_test(lines)
    reader = _Reader(Form.DEATH if is_report else Form.MENTION, judge)
    for index, line in enumerate(lines):
        reader.read(line, lines[index : index + _DETAIL_LINES])
    distinct: dict[object, Fields] = {}
    for error in reader.finish(has_failed=has_failed, has_victim=has_victim):
        key = tuple(map(error.get, ("failure", "rank", "is_in_failed_test")))
        if key in distinct and not distinct[key].keys().isdisjoint(("may_be_caught", "is_ignored")):
            del distinct[key]  # The later error may be the one that the program ended on.
        distinct.setdefault(key, error)
    return list(distinct.values())


def _is_ordinary_output(line: str) -> bool:
    """Whether a line shows that the program has gone on after any error before it."""
    if _WENT_ON.search(line):
        return True
    return not is_aftermath(line) and not FAILED.search(line)


class _Reader:
    """Reads output a line at a time, and gives each error a `Form`: how much its printing proves."""

    def __init__(self, least_form: Form, judge: Judge | None) -> None:
        """`least_form` is the form of an exception of which the output proves no more."""
        self._sightings = Sightings(judge)
        self._results = PrintedResults(self._sightings)
        self._traceback = PrintedTraceback(least_form)
        self._pytest = PytestSection()
        self._torchrun_rank: int | None = None  # the rank of the open entry in torchrun's summary

    def finish(self, *, has_failed: bool, has_victim: bool) -> list[Fields]:
        """Ends the output, and returns its errors."""
        if has_victim:
            self._sightings.note_failed_client()
        return self._results.finish(has_failed=has_failed)

    def read(self, line: str, details: list[str]) -> None:
        """Reads one line. `details` is that line and the next few."""
        if self._traceback.skips(line):
            return
        self._traceback.follow(line)
        self._pytest.follow(line)
        if entry := _TORCHRUN_RANK.match(line):
            self._torchrun_rank = int(entry[1])
        is_exception = _EXCEPTION.search(line) is not None and not line.startswith("  ")
        text = "\n".join(details)
        error = self._error_in(line, text)
        if is_exception or PYTEST_ASSERTION.match(line):
            self._end_exception(line, error, text)
        elif error:
            self._add(error, self._form_of(error, line, text, self._traceback.form_of_bare_line), line)
        ends_test = self._results.follow(line)
        if ends_test or error or self._traceback.is_open:
            return
        if _is_ordinary_output(line):
            self._sightings.line_count += 1

    def _end_exception(self, line: str, error: Fields | None, details: str) -> None:
        """Takes in the last line of a traceback."""
        form = Form.REPORT if PYTEST_EXCEPTION.match(line) else self._traceback.form
        causes = [] if "AssertionError" in line else self._traceback.causes
        is_victim = error["failure"] in SYMPTOMS if error else LOST_PEER.search(line) is not None
        if form > Form.MENTION and not is_victim:
            # A kernel's fault comes before the exception that reports it, and may have another kind.
            self._sightings.note_other_failure(causes, Form.DEATH if error else Form.REPORT)
        elif form > Form.MENTION and not error:
            self._sightings.note_victim(logs_its_cause=False)
        chain = list(causes)
        own_line_count = 1 if error is None else 0  # `read` counts this line as ordinary unless it is known
        for cause in causes:
            cause.form = form
            cause.line_count = self._sightings.line_count + own_line_count
        if error:
            chain.append(self._add(error, self._form_of(error, line, details, form), line))
        self._traceback.close(form, chain)

    def _form_of(self, error: Fields, line: str, details: str, form: Form) -> Form:
        """What the printing of an error proves. `form` is what the traceback around it proves."""
        for native_form, words in _NATIVE_FORMS.items():
            if words.search(line) or words.match(details):
                form = max(form, native_form)
        if error["failure"] in ("signal", "killed"):
            form = max(form, Form.DEATH)
        if form == Form.MENTION:
            return form
        if self._pytest.is_captured_output(line):
            return Form.REPORT if self._pytest.has_lost_peer else Form.MENTION
        return Form.REPORT if "rank" in error else form

    def _add(self, error: Fields, form: Form, line: str) -> Sighting:
        logs_its_cause = _LOGGED_BY_CHILD.search(line) is not None
        if error["failure"] in SYMPTOMS and (form > Form.MENTION or logs_its_cause):
            self._sightings.note_victim(logs_its_cause=logs_its_cause)
            form = max(form, Form.DEATH)
        self._results.add(error)
        sighting = self._sightings.add(error, form)
        sighting.program = self._traceback.program
        if form == Form.REPORT and self._pytest.is_captured_output(line):
            error["is_guess"] = True  # The test may have provoked the error, and lost another process.
        return sighting

    def _error_in(self, line: str, details: str) -> Fields | None:
        located = locate(line)
        if located and is_quotation(line, located[1]):
            return None
        if located is None and self._traceback.is_of_download and (request := _FAILED_REQUEST.search(line)):
            located = ("download", request.start())
        if located is None or self._pytest.is_in_assertion:
            return None
        kind, position = located
        is_harmless = _NOT_AN_ERROR.search(line[:position]) or _WENT_ON.search(line)
        if is_harmless and not _IS_FATAL_WARNING.match(details):
            return None
        error = fields_of(kind, details if kind == "out_of_memory" else line)
        if rank := _RANK.search(line):
            error["rank"] = int(next(filter(None, rank.groups())))
        elif kind in SYMPTOMS and self._torchrun_rank is not None:
            error["rank"] = self._torchrun_rank
        return error
