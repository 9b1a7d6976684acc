"""Reads a shell script to learn whether it discards the failure of one of its commands.

A shell leaves no trace of going past a command: in `python probe.py || true; false`, all that follows the
probe is built in, and takes microseconds. So only the script's text can tell. A script that may keep the
status, or that this module does not understand, is left to the sidecar's `aftermath.py`.
"""

from __future__ import annotations

import os
import re
import shlex
from typing import NamedTuple, Sequence

MAX_SCRIPT_BYTES = 256 << 10  # A longer script is not read.
_SHELLS = ("sh", "ash", "bash", "dash", "ksh", "zsh")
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
_STATUS = re.compile(r"\$\{?(?:\?|PIPESTATUS|pipestatus)")
_HARMLESS = ("true", ":", "echo", "printf")  # commands that neither keep a failure nor end the script
_JUMPS = ("exit", "return", "break")
_LAST_IN_BLOCK = ("", "}", ")", "fi", "else", "elif", "esac", "done")
_MAX_FOLLOWED_COMMANDS = 1000  # Following them all takes a time that grows with the square of their number.
_PROGRAM_WORDS = 3  # An interpreter and an option may come before the word that the script has.


class _ShellCommand(NamedTuple):
    """A simple command or a keyword, and the operator after it."""

    words: list[str]
    operator: str = ";"


class ShellCall(NamedTuple):
    """The command line of a shell that runs a script."""

    options: list[str]
    operand: str  # the script itself if `is_inline`, and else its path
    is_inline: bool


class CommandFate(NamedTuple):
    """A command of a script, and whether the script is seen to discard its failure."""

    words: list[str]
    is_discarded: bool


def shell_call(argv: Sequence[str]) -> ShellCall | None:
    """Splits a shell's command line. None for another program, or a shell that reads from a pipe."""
    if os.path.basename(argv[0]).lstrip("-") not in _SHELLS:
        return None
    options: list[str] = []
    for word in argv[1:]:
        is_value_of_option = bool(options) and options[-1][0] in "-+" and options[-1][-1] in "oO"
        if not word.startswith(("-", "+")) and not is_value_of_option:
            is_inline = any("c" in option for option in options if option[0] == "-" and option[:2] != "--")
            return ShellCall(options, word, is_inline)
        options.append(word)
    return None


def fates(script: str, options: Sequence[str]) -> list[CommandFate]:
    """What becomes of the failure of each command that can fail.

    Commands in the background are left out, since the script does not say what becomes of their failure.
    """
    commands = _commands_after(options, script)
    if len(commands) > _MAX_FOLLOWED_COMMANDS:
        return []
    follower = _Script(commands)
    return [
        CommandFate(command.words, follower.goes_past(index))
        for index, command in enumerate(commands)
        if command.words[0] not in (*_HARMLESS, *_KEYWORDS, "set") and command.operator != "&"
    ]


def goes_past(script: str, options: Sequence[str], argv: Sequence[str]) -> bool:
    """Whether the script is seen to discard a failure of the command `argv`. `options` are the shell's."""
    commands = _commands_after(options, script)
    likenesses = [_likeness(command.words, argv) for command in commands]
    best = max(filter(None, likenesses), default=None)
    places = [index for index, likeness in enumerate(likenesses) if likeness and likeness == best]
    return bool(places) and all(map(_Script(commands).goes_past, places))


def _commands_after(options: Sequence[str], script: str) -> list[_ShellCommand]:
    """The script's commands, after one that sets the shell's options."""
    script = _HERE_DOCUMENT.sub(r"\2", script)
    return [_ShellCommand(["set", *options]), *_commands(_FUNCTION_KEYWORD.sub(r"\1() ", script))]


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


def _likeness(words: list[str], argv: Sequence[str]) -> tuple[int, int] | None:
    """Orders the commands that can have started a process. None for any other command."""
    if words[0] in (*_HARMLESS, "set"):
        return None
    programs = set(map(os.path.basename, argv[:_PROGRAM_WORDS]))
    for index, word in enumerate(words):
        if os.path.basename(word) in programs:
            arguments = words[index + 1 :]
            if not all(each in argv or _EXPANDED.search(each) for each in arguments):
                return None
            return len(arguments), -index
    return None


class _Script:
    """Follows a failure through a script's commands. An index is a command's place among them."""

    def __init__(self, commands: list[_ShellCommand]) -> None:
        self._commands = [*commands, _ShellCommand([""])]  # The last stands for the script's end.
        self._closers: dict[int, int] = {}  # the end of each compound command, by its start
        self._enclosing: list[int | None] = []  # the start of the compound command around each command
        starts: list[int] = []
        for index in range(len(self._commands)):
            if starts and self._name(index) == _CLOSERS[self._name(starts[-1])]:
                self._closers[starts.pop()] = index
            self._enclosing.append(starts[-1] if starts else None)
            if self._name(index) in _CLOSERS:
                starts.append(index)

    def goes_past(self, index: int) -> bool:
        """Whether the failure of a command, or of the compound command that ends there, is discarded."""
        while self._commands[index].operator in ("|", "|&", "&&") and not self._is_lost_in_pipe(index):
            is_before_and = self._commands[index].operator == "&&"
            following = index + 1
            index = self._end_of(following)
            if is_before_and:  # `set -e` does not apply to a command before `&&`.
                end = self._end_of_list(index)
                return not self._jumps(following, end) and self._goes_past_list(end, exits_on_error=False)
        if self._commands[index].operator in ("|", "|&"):
            return not self._reads_status(self._end_of_list(index) + 1)
        return self._goes_past_list(index, exits_on_error=self._may_have_option(index, "errexit"))

    def _is_lost_in_pipe(self, index: int) -> bool:
        return self._commands[index].operator != "&&" and not self._may_have_option(index, "pipefail")

    def _goes_past_list(self, index: int, *, exits_on_error: bool) -> bool:
        """Like `goes_past`, for the last command of a pipeline or of a list with `&&`."""
        operator = self._commands[index].operator
        following = index + 1
        if operator == "||":
            return self._are_harmless(following, self._end_of_list(self._end_of(following)))
        if self._name(following) in _AFTER_CONDITION:
            return self._is_mere_condition(index)
        if operator == "&" or self._reads_status(following):
            return False
        is_last = operator == ";;" or self._name(following) in _LAST_IN_BLOCK
        is_last |= self._commands[following].words in (["exit"], ["return"])
        if exits_on_error or is_last:
            return self._goes_past_block(index)
        return not any(each.words[0] == "trap" and "ERR" in each.words for each in self._commands)

    def _goes_past_block(self, index: int) -> bool:
        """Whether the failure is discarded by whatever runs the block or function around a command."""
        start = self._enclosing[index]
        if start is None or start not in self._closers:
            return False
        if function := self._function_at(start):
            calls = [place for place, command in enumerate(self._commands) if _calls(command, function)]
            return bool(calls) and all(map(self.goes_past, calls))
        is_substitution = self._commands[start - 1].operator == "("
        return not is_substitution and self.goes_past(self._closers[start])

    def _is_mere_condition(self, index: int) -> bool:
        """Whether the `if` or `while` that tests a command does nothing, or only prints, when that fails."""
        start = self._enclosing[index]
        if start is None or start not in self._closers:
            return False
        end = self._closers[start]
        if self._jumps(index + 1, end):
            return False
        names = {self._name(place) for place in range(start, end)}
        return names.isdisjoint(("!", "else", "elif", "until")) or self._are_harmless(index + 1, end)

    def _are_harmless(self, first: int, last: int) -> bool:
        return all(self._name(place) in (*_HARMLESS, *_KEYWORDS) for place in range(first, last + 1))

    def _jumps(self, first: int, last: int) -> bool:
        """Whether commands may leave a script or a loop, so that what follows is the way of a failure."""
        return any(self._name(place) in _JUMPS for place in range(first, last + 1))

    def _reads_status(self, index: int) -> bool:
        """Whether the statement that starts here has `$?`, perhaps in arithmetic such as `((all |= $?))`."""
        words, operator = self._commands[index]
        if any(map(_STATUS.search, words)):
            return True
        goes_on = words[0] in ("if", "!", "case", "{", "(") or operator in ("(", "|")
        return goes_on and self._reads_status(index + 1)

    def _end_of_list(self, index: int) -> int:
        while self._commands[index].operator in ("|", "|&", "&&"):
            index = self._end_of(index + 1)
        return index

    def _may_have_option(self, index: int, option: str) -> bool:
        """Whether "errexit" or "pipefail" may be on at a command, also because of a file that was sourced."""
        blocks = self._blocks_around(index)
        # A function runs later than it is written.
        end = len(self._commands) if any(map(self._function_at, blocks)) else index
        is_on = False
        for place, (words, _) in enumerate(self._commands[:end]):
            # Any other `set` may be in a subshell, or in a function or a branch that has not run.
            is_sure_to_run = place < index and self._enclosing[place] in (None, *blocks)
            is_on |= words[0] in ("source", ".")
            sign = ""
            for word in words[1:] if words[0] == "set" else ():
                is_flags = re.fullmatch("[-+][a-zA-Z]+", word) is not None
                if is_flags:
                    sign = word[0]
                if word == option or (is_flags and option == "errexit" and "e" in word):
                    is_on = sign == "-" or (is_on and not is_sure_to_run)
        return is_on

    def _blocks_around(self, index: int) -> list[int]:
        """The starts of the compound commands around a command."""
        start = self._enclosing[index]
        return [] if start is None else [start, *self._blocks_around(start)]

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
