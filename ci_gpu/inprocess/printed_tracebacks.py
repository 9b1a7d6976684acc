"""Follows the tracebacks in printed output, and pytest's reports of failures, which are made of them."""

from __future__ import annotations

import re

from .known_errors import DOWNLOAD_FUNCTION
from .other_processes import LOST_PEER
from .sightings import Form, Sighting

_HEADING = "Traceback (most recent call last):"
_FINALIZER_HEADING = "Exception ignored "
# The traceback of an error that nothing caught starts at the outermost frame of a process or a thread.
_OUTERMOST_FRAMES = {
    Form.LAST_WORDS: re.compile(r", in (?:<module>|_bootstrap_inner)$"),
    Form.DEATH: re.compile(r", in (?:_run_module_as_main|_bootstrap)$"),  # no job's handler is this far out
}
_TOP_LEVEL = re.compile(r'File "([^"]+)", line \d+, in <module>$')
_REPORTED_ERROR = re.compile(r"^ERROR: \w+ \(|terminated with the following error")
# After these, an exception's message goes on with the error behind it: NCCL's, or that of a loader's worker.
_INNER_ERROR = re.compile(r"Last error:$|Original Traceback \(")
_DOWNLOAD_FRAME = re.compile(rf", in (?:{DOWNLOAD_FUNCTION})$")

PYTEST_EXCEPTION = re.compile(r"E {2,}\S")
PYTEST_ASSERTION = re.compile(r"E {2,}(?:assert |AssertionError|Failed: )")
_PYTEST_STATUS = re.compile(r"E .*\.(?:returncode|exitcode)$")


class PrintedTraceback:
    """What is known of the traceback that is being printed, and of the one before it."""

    def __init__(self, least_form: Form) -> None:
        """`least_form` is the form of an exception of which the output proves no more."""
        self.form = least_form
        self.causes: list[Sighting] = []  # the known errors that led to this exception
        self.is_open = False
        # The file of its top level. It is empty if that is not shown, and None outside a traceback.
        self.program: str | None = None
        self.is_of_download = False  # whether it goes through a function that downloads
        self._least_form = least_form
        self._last_form = least_form
        self._last_program: str | None = None
        self._last_chain: list[Sighting] = []  # the known errors among the last exception and its causes
        self._expects_first_frame = False
        self._is_of_finalizer = False

    @property
    def form_of_bare_line(self) -> Form:
        """The form of an error that does not end a traceback. It may go on with an exception's message."""
        return Form.MENTION if self.is_open or self.form == self._least_form else self.form

    def skips(self, line: str) -> bool:
        """Whether the next line belongs to an error in `__del__` or `atexit`, which ends no program."""
        if not self._is_of_finalizer and not line.startswith(_FINALIZER_HEADING):
            return False
        self._is_of_finalizer = line.startswith((_FINALIZER_HEADING, _HEADING, " "))
        return True

    def follow(self, line: str) -> None:
        """Takes in the next line."""
        if _DOWNLOAD_FRAME.search(line):
            self.is_of_download = True
        if self.program == "" and (top_level := _TOP_LEVEL.search(line)):
            self.program = top_level[1]
        if _INNER_ERROR.search(line):
            self.form = self._last_form
            self.program = self._last_program
        if _REPORTED_ERROR.search(line):
            self.form = Form.REPORT
        elif line.endswith(_HEADING):
            self._expects_first_frame = True
            self.is_open = True
            self.program = self.program or ""
        elif self._expects_first_frame:
            self._expects_first_frame = False
            for form, frame in _OUTERMOST_FRAMES.items():
                if frame.search(line):
                    self.form = max(self.form, form)
        elif "the above exception" in line.lower():
            self._follow_chain(is_cause="direct cause" in line)

    def close(self, form: Form, chain: list[Sighting]) -> None:
        """Ends the traceback. `chain` has the known errors among its exception and the causes."""
        for sighting in chain:
            sighting.program = self.program
        self._last_form = form
        self._last_program = self.program
        self.program = None
        self._last_chain = chain
        self.form = self._least_form
        self.causes = []
        self.is_open = False
        self.is_of_download = False

    def _follow_chain(self, *, is_cause: bool) -> None:
        """The last exception was caught, so it counts only as the cause of the next."""
        for sighting in self._last_chain:
            sighting.form = Form.MENTION
        if is_cause:
            self.causes = self._last_chain
        if self._last_form == Form.REPORT:
            self.form = Form.REPORT


class PytestSection:
    """What pytest has printed so far about one failed test."""

    def __init__(self) -> None:
        self.is_in_assertion = False  # whether the line continues the text of an assertion
        self.has_error = False  # whether the test's own error has been shown
        self.has_lost_peer = False  # whether that error is about another process

    def is_captured_output(self, line: str) -> bool:
        """Whether the line is of what the test has printed, and not of the test's own error."""
        return self.has_error and not line.startswith("E ")

    def follow(self, line: str) -> None:
        """Takes in the next line."""
        if PYTEST_ASSERTION.match(line):
            self.is_in_assertion = True
        elif not line.startswith("E "):
            self.is_in_assertion = False
        if PYTEST_EXCEPTION.match(line):
            self.has_error = True
            self.has_lost_peer |= bool(LOST_PEER.search(line) or _PYTEST_STATUS.match(line))
        elif line.startswith(("___", "===")):  # the next heading
            self.has_error = False
            self.has_lost_peer = False
