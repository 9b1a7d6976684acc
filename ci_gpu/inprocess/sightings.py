"""Judges the known errors in a program's output by what the output does after each.

An error is a cause only if the program ended on it. Any other error gets `may_be_caught`.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Callable, Optional

from .known_errors import Fields


class Form(IntEnum):
    """What the way in which an error is printed proves, from least to most."""

    MENTION = 0  # a bare line, or the traceback of an error that was caught
    LAST_WORDS = 1  # how a program usually ends, although it can print the same and go on
    DEATH = 2  # a process has certainly died, although its script may go on
    REPORT = 3  # a test runner's report of a failure, or the end of a rank


# How many lines of ordinary output may follow an error that is a cause.
_MOST_LATER_LINES = {Form.MENTION: 0, Form.LAST_WORDS: 0, Form.DEATH: 10, Form.REPORT: float("inf")}
_MOST_LINES_UNTIL_VICTIM = 50  # other processes go on printing until they notice that one has ended
_MAX_OPEN = 200


# Returns more fields for an error that a program has ended on, from what is known outside the output. It gets
# `Sighting.program`, and whether the form is a report.
Judge = Callable[[Optional[str], bool], Fields]


class Sighting:
    """One known error in the output."""

    def __init__(self, error: Fields, form: Form, line_count: int) -> None:
        self.error = error
        self.form = form
        self.line_count = line_count  # the lines of ordinary output before it
        self.program: str | None = None  # see `PrintedTraceback.program`


class Sightings:
    """The errors of the running program that later output may yet excuse."""

    def __init__(self, judge: Judge | None) -> None:
        self._judge = judge
        self.line_count = 0  # the lines of ordinary output so far
        self._open: list[Sighting] = []

    def add(self, error: Fields, form: Form) -> Sighting:
        """Adds an error. It has `may_be_caught` until `settle` finds that it is a cause."""
        error["may_be_caught"] = True
        sighting = Sighting(error, form, self.line_count)
        self._open.append(sighting)
        if len(self._open) > _MAX_OPEN:
            self._drop_repeats()
        return sighting

    def note_victim(self, *, logs_its_cause: bool) -> None:
        """Notes that a process has failed because another had, which confirms the errors just before.

        With `logs_its_cause`, the other process is known to catch and log the error on which it ends.
        """
        for sighting in self._open:
            later_lines = self.line_count - sighting.line_count
            may_have_ended = logs_its_cause or sighting.form > Form.MENTION
            if later_lines <= (_MOST_LINES_UNTIL_VICTIM if may_have_ended else 0):
                sighting.form = max(sighting.form, Form.DEATH)
                sighting.line_count = self.line_count

    def note_failed_client(self) -> None:
        """Notes that a client has given up, so that the lines since a server's end were the client's."""
        for sighting in self._open:
            later_lines = self.line_count - sighting.line_count
            if sighting.form > Form.MENTION and later_lines <= _MOST_LINES_UNTIL_VICTIM:
                sighting.line_count = self.line_count

    def note_other_failure(self, causes: list[Sighting], least_kept: Form) -> None:
        """Notes a failure that follows from none of the errors before it, except from `causes`."""
        self._open = [each for each in self._open if each.form >= least_kept or each in causes]

    def settle(self, *, has_failed: bool) -> None:
        """Ends a program's output. `has_failed` says that this very program is known to have failed."""
        for sighting in self._open:
            has_gone_on = self.line_count - sighting.line_count > _MOST_LATER_LINES[sighting.form]
            if not has_gone_on and (has_failed or sighting.form > Form.MENTION):
                del sighting.error["may_be_caught"]
                if self._judge and "is_in_failed_test" not in sighting.error:
                    sighting.error.update(self._judge(sighting.program, sighting.form == Form.REPORT))
        self._open = []

    def _drop_repeats(self) -> None:
        """Keeps the latest of each kind, rank and form, so that a log full of errors is read quickly."""
        latest = {(each.error["failure"], each.error.get("rank"), each.form): each for each in self._open}
        self._open = list(latest.values())[-_MAX_OPEN // 2 :]
