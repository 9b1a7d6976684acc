"""Reads a shell script to learn whether it fails when one of its commands does.

A shell leaves no trace of going past a command: in `python probe.py || true; false`, all that follows the
probe is built in, and takes microseconds. So only the script's text can tell. Whatever this module does not
understand counts as going past.
"""

from __future__ import annotations

import os
import re
import shlex
from typing import NamedTuple, Sequence

_HERE_DOCUMENT = re.compile(
    r"""(?<!<)<<-?\s*['"\\]?(\w+)['"]?([^\n]*\n).*?^\t*\1$""", re.DOTALL | re.MULTILINE
)
_FUNCTION_KEYWORD = re.compile(r"\bfunction +([\w:-]+) *(?:\(\))?(?=\s*\{)")
_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\$\{[^}]*\}|\\.|[^\s;&|()<>'"\\])+"""
_TOKEN = re.compile(
    rf"\\\n|#[^\n]*|(?:\d*[<>]+&?|&>>?)[ \t]*{_WORD}"  # These are dropped: comments and redirections.
    rf"|(?P<operator>(?:&&|\|\||\|&?)\s*|;;|[;&()\n])|(?P<word>{_WORD})",
    re.DOTALL,
)
_CLOSERS = {"{": "}", "(": ")", "if": "fi", "case": "esac", "for": "done", "while": "done", "until": "done"}
_AFTER_CONDITION = ("then", "do")
_KEYWORDS = (*_CLOSERS, *_CLOSERS.values(), *_AFTER_CONDITION, "else", "elif", "!")
_EXPANDED = re.compile(r"[$*?~`{]")
_EXITS_WITH_VARIABLE = re.compile(r"""(?:\bexit|--exit-status)[ =]"?\$""")
_PROGRAM_WORDS = 3  # An interpreter and an option may come before the word that the script has.


class _ShellCommand(NamedTuple):
    """A simple command or a keyword, and the operator after it."""

    words: list[str]
    operator: str = ";"


def fails_with(script: str, options: Sequence[str], argv: Sequence[str]) -> bool:
    """Whether the script is known to fail if the command `argv` does. `options` are the shell's own."""
    script = _HERE_DOCUMENT.sub(r"\2", script)
    commands = _commands(_FUNCTION_KEYWORD.sub(r"\1() ", script))
    reader = _Script(
        [_ShellCommand(["set", *options]), *commands], _EXITS_WITH_VARIABLE.search(script) is not None
    )
    places = [index + 1 for index, command in enumerate(commands) if _may_have_started(command.words, argv)]
    return bool(places) and all(map(reader.fails_with, places))


def _commands(script: str) -> list[_ShellCommand]:
    commands: list[_ShellCommand] = []
    words: list[str] = []
    is_after_closer = False
    for token in _TOKEN.finditer(script):
        word = token["word"]
        operator = (token["operator"] or "").strip(" \t\n") or ";"
        if word and (words or word not in _KEYWORDS):
            words += shlex.split(word)
        elif word or operator in "()":
            if words:
                commands.append(_ShellCommand(words, "(" if operator == "(" else ";"))
            commands.append(_ShellCommand([word or operator]))
            words = []
            is_after_closer = (word or operator) in _CLOSERS.values()
        elif token["operator"]:
            if words:
                commands.append(_ShellCommand(words, operator))
            elif is_after_closer:
                commands[-1] = commands[-1]._replace(operator=operator)
            words = []
            is_after_closer = False
    return [*commands, _ShellCommand(words)] if words else commands


def _may_have_started(words: list[str], argv: Sequence[str]) -> bool:
    """Whether a command names the process's program, and gives it no argument that the process lacks."""
    programs = set(map(os.path.basename, argv[:_PROGRAM_WORDS]))
    for index, word in enumerate(words):
        if os.path.basename(word) in programs:
            return all(each in argv or _EXPANDED.search(each) for each in words[index + 1 :])
    return False


class _Script:
    """Follows a failure through a script's commands. An index is a command's place among them."""

    def __init__(self, commands: list[_ShellCommand], exits_with_variable: bool) -> None:
        self._commands = [*commands, _ShellCommand([""])]  # The last stands for the script's end.
        self._exits_with_variable = exits_with_variable
        self._closers: dict[int, int] = {}  # the end of each compound command, by its start
        self._enclosing: list[int | None] = []  # the start of the compound command around each command
        starts: list[int] = []
        for index in range(len(self._commands)):
            if starts and self._name(index) == _CLOSERS[self._name(starts[-1])]:
                self._closers[starts.pop()] = index
            self._enclosing.append(starts[-1] if starts else None)
            if self._name(index) in _CLOSERS:
                starts.append(index)

    def fails_with(self, index: int) -> bool:
        """Whether the failure of a command, or of the compound command that ends there, fails the script."""
        if not self._ends_its_block(index):
            return False
        start = self._enclosing[index]
        if start is None:
            return True
        if start not in self._closers:
            return False
        if function := self._function_at(start):
            calls = [place for place, command in enumerate(self._commands) if _calls(command, function)]
            return bool(calls) and all(map(self.fails_with, calls))
        is_substitution = self._commands[start - 1].operator == "("
        return not is_substitution and self.fails_with(self._closers[start])

    def _ends_its_block(self, index: int) -> bool:
        """Whether the block around a command ends with a failure if the command fails."""
        if self._name(index - 1) == "!":
            return False
        while self._commands[index].operator in ("|", "|&"):
            if not self._has_option(index, "pipefail"):
                return False
            index = self._end_of(index + 1)
        exits_on_error = self._has_option(index, "errexit")
        while self._commands[index].operator in ("&&", "|"):
            exits_on_error = False  # The option does not apply to a command before `&&`.
            index = self._end_of(index + 1)
        operator = self._commands[index].operator
        if operator == "||":
            return self._passes_status_on(index + 1)
        if operator == "&" or self._name(index + 1) in _AFTER_CONDITION:
            return False
        is_last = operator == ";;" or self._name(index + 1) in ("", "}", ")", "fi", "else", "elif", "esac")
        return exits_on_error or is_last or self._passes_status_on(index + 1)

    def _passes_status_on(self, index: int) -> bool:
        """Whether the command after a failure ends the script with it, or saves the status for that."""
        words = self._commands[index].words
        if words == ["{"]:
            words = self._commands[self._end_of(index) - 1].words
        is_handler = self._commands[index - 1].operator == "||"
        if words[0] == "exit":
            return words[1:] in ([], ["$?"]) or (is_handler and words[1] != "0")
        is_saved = words[0].endswith("=$?") or ("--exit-status" in words and "$?" in words)
        return is_saved and self._exits_with_variable

    def _has_option(self, index: int, option: str) -> bool:
        """Whether the last `set` before a command has left "errexit" or "pipefail" on."""
        is_on = False
        for words, _ in self._commands[:index]:
            sign = ""
            for word in words[1:] if words[0] == "set" else ():
                is_flags = re.fullmatch("[-+][a-zA-Z]+", word) is not None
                if is_flags:
                    sign = word[0]
                if word == option or (is_flags and option == "errexit" and "e" in word):
                    is_on = sign == "-"
        return is_on

    def _function_at(self, start: int) -> str | None:
        """The name of the function whose body starts here, as in `name() {`."""
        is_function = start > 3 and (self._name(start - 2), self._name(start - 1)) == ("(", ")")
        return self._commands[start - 3].words[-1] if is_function else None

    def _end_of(self, index: int) -> int:
        return self._closers.get(index, index)

    def _name(self, index: int) -> str:
        return self._commands[index].words[0]


def _calls(command: _ShellCommand, function: str) -> bool:
    return command.words[0] == function and command.operator != "("
