"""Judges whether the job has failed with the program whose error ends a log, or has gone past it.

A log looks the same either way. So the evidence is the job's command, its exit status, and how long the job
has outlived the log.
"""

import contextlib
import os
from collections.abc import Sequence
from itertools import pairwise

from ci_gpu.inprocess.known_errors import Fields
from ci_gpu.inprocess.shell_script import MAX_SCRIPT_BYTES, CommandFate, fates, shell_call
from ci_gpu.inprocess.symptoms import STATUSES_OF_OTHER_COMMANDS, from_exit_status

_OPTIONS_FOR_CODE = {"<string>": "-c", "<stdin>": "-"}  # by the file name that Python gives such code


class LastWords:
    """What is known of how a job has ended. `command` is empty if the job's command is unknown."""

    def __init__(self, command: Sequence[str], exit_status: int | None) -> None:
        self._exit_status = exit_status
        self._fates: list[CommandFate] = []
        with contextlib.suppress(ValueError, IndexError, RecursionError):  # not a script that can be followed
            self._fates = _fates_of(command) if command else []

    def judge(self, program: str | None, is_report: bool, *, has_outlived_log: bool) -> Fields:
        """More fields for the error: `is_ignored`, `is_guess`, or none if the job has failed with it."""
        if program is None:
            return {} if is_report else self._judge_native()
        discarded = {is_discarded for words, is_discarded in self._fates if _runs(words, program)}
        if discarded == {True}:
            return {"is_ignored": True}
        if is_report:
            return {}
        has_gone_on = has_outlived_log or self._exit_status in STATUSES_OF_OTHER_COMMANDS
        if has_gone_on and not discarded:
            return {"is_ignored": True}
        if not has_gone_on and self._ends_with(program):
            return {}
        return {"is_guess": True}  # The program may have caught the error, and only printed its traceback.

    def _ends_with(self, program: str) -> bool:
        """Whether the job's last command, apart from `tee`, is Python with this program."""
        commands = [words for words, _ in self._fates if words[0] != "tee"]
        if not commands:
            return False
        operands = [word for word in commands[-1] if not word.startswith("-")]
        for interpreter, operand in pairwise(operands):
            if os.path.basename(interpreter).startswith("python"):
                return _names_file(operand, program) or _names_module(operand, program)
        return False

    def _judge_native(self) -> Fields:
        """Judges an error without a traceback, which does not say which command has printed it."""
        has_crashed = self._exit_status is not None and from_exit_status(self._exit_status) is not None
        discards_any = any(is_discarded for _, is_discarded in self._fates)
        return {"is_guess": True} if discards_any and not has_crashed else {}


def _fates_of(command: Sequence[str]) -> list[CommandFate]:
    """The commands of the job's script, or else its one command, and whether each failure is discarded."""
    shell = shell_call(command)
    if shell is None:
        return [CommandFate(list(command), is_discarded=False)]
    return fates(shell.operand if shell.is_inline else _text_of(shell.operand), shell.options)


def _runs(words: list[str], path: str) -> bool:
    """Whether a command runs the Python file, by its name or as a module."""
    if path in _OPTIONS_FOR_CODE:
        return _OPTIONS_FOR_CODE[path] in words and any("python" in word for word in words)
    if any(_names_file(word, path) for word in words):
        return True
    return any(_names_module(word, path) for option, word in pairwise(words) if option == "-m")


def _names_file(word: str, path: str) -> bool:
    return bool(path) and os.path.basename(word) == os.path.basename(path)


def _names_module(word: str, path: str) -> bool:
    module = path.removesuffix(".py").removesuffix("/__main__").replace("/", ".")
    return module.endswith(f".{word}")


def _text_of(path: str) -> str:
    """The text of a small regular file. Empty for anything else."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_SCRIPT_BYTES:
            with open(path, encoding="utf-8") as file:
                return file.read()
    return ""
