"""Reads a makefile to learn whether make discards the failure of one of its commands.

Like a shell, make leaves no trace of going past a command. It does so for a line that starts with `-`, for
`$(shell ...)`, and for all lines under `.IGNORE` or `--ignore-errors`.
"""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase
from glob import escape, glob
from typing import Iterator, Sequence

from .mailbox import read_bytes

_DEFAULT_NAMES = ("GNUmakefile", "makefile", "Makefile")
_MAX_FILES = 32
# `-f FILE`, `-sfFILE` or `--file=FILE`, in arguments that are joined by NUL.
_FILE_OPTION = re.compile(r"\0(?:-[a-zA-Z]*?f\0?|--(?:make)?file[=\0])([^\0]+)")
_INCLUDE = re.compile(r"^[-s]?include +(.*)", re.MULTILINE)
# A line of a recipe begins with a tab, or follows its target after a semicolon.
_RECIPE = re.compile(r"^(?:\t|[^\t#=\n]+:[^=;\n]*;)(?P<signs>[-@+ \t]*)(?P<command>.+)", re.MULTILINE)
# The command in `$(shell COMMAND)` or in `NAME != COMMAND`.
_SHELL_FUNCTION = re.compile(r"(?:\$[({]shell|^\w+ *!=) +((?:[^()\n]|\([^()\n]*\))+)", re.MULTILINE)
# `$(NAME)`, which may have another inside, `${NAME}`, or a variable of one character such as `$@`.
_VARIABLE = re.compile(r"\$(?:\((?:[^()]|\([^()]*\))*\)|\{[^}]*\}|[^$])")
# A variable whose value begins with a recipe's `-`, in the makefile or on make's command line.
_IGNORING_VARIABLE = re.compile(r"\b(\w+) *[:?]*= *[@+]*-")
_NOT_COMPARED = re.compile(r"""[\s'"\\$]""")  # make and the shell remove or change these
# make passes its options of one letter on as the first word of MAKEFLAGS.
_IGNORES_ALL = re.compile("[a-zA-Z]*i")


def goes_past(makefile: str, flags: str, argv: Sequence[str]) -> bool:
    """Whether make is seen to discard a failure of the command `argv`. `flags` is MAKEFLAGS."""
    makefile = makefile.replace("\\\n", " ")
    if _IGNORES_ALL.match(flags) or re.search(r"^\.IGNORE *:", makefile, re.MULTILINE):
        return True
    ignoring_variables = set(_IGNORING_VARIABLE.findall(f"{makefile}\n{flags}"))
    lines = [(line["command"], _is_ignored(line, ignoring_variables)) for line in _RECIPE.finditer(makefile)]
    lines += [(command, True) for command in _SHELL_FUNCTION.findall(makefile)]
    command = argv[-1] if argv[-2:-1] in (["-c"], ["-ec"]) else " ".join(argv)
    # The line with most text in common has started the command. Of equal lines, any may have.
    likenesses = [_likeness(line, command) for line, _ in lines]
    best = max(likenesses, default=0)
    if best == 0:
        return False
    return any(is_ignored for (_, is_ignored), likeness in zip(lines, likenesses) if likeness == best)


def read_makefiles(folder: str, make_argv: Sequence[str]) -> str:
    """The text of the makefiles of a make that runs in `folder`, and of those that they include by name."""
    defaults = [name for name in _DEFAULT_NAMES if os.path.isfile(os.path.join(folder, name))]
    names = _FILE_OPTION.findall("\0".join(make_argv)) or defaults[:1]
    texts: list[str] = []
    for name in names:
        for path in _files(folder, name):
            if len(texts) < _MAX_FILES:
                texts.append(os.fsdecode(read_bytes(path)))
                names += " ".join(_INCLUDE.findall(texts[-1])).split()
    return "\n".join(texts)


def _is_ignored(line: re.Match[str], ignoring_variables: set[str]) -> bool:
    """Whether a recipe's line begins with `-`, perhaps from a variable."""
    first_word = line["command"].partition(" ")[0]
    variables = {reference.strip("$(){}") for reference in _VARIABLE.findall(first_word)}
    return "-" in line["signs"] or not variables.isdisjoint(ignoring_variables)


def _files(folder: str, pattern: str) -> Iterator[str]:
    return filter(os.path.isfile, glob(os.path.join(folder, pattern)))


def _likeness(line: str, command: str) -> int:
    """How much text a line has outside its variables, plus 1. It is 0 if the line cannot be the command."""
    # A shell replaces itself with its last command, which then lacks the rest of the line.
    last_command = re.split(r"&&|;", line)[-1]
    bare_command = re.sub(r"^(?:\s*\w+=\S*)*|\d?[<>].*", "", last_command)
    for candidate in (line, bare_command):
        texts = [_NOT_COMPARED.sub("", text) for text in _VARIABLE.split(candidate)]
        # A script's interpreter comes before the script's path.
        pattern = "*".join(["", *map(escape, texts)])
        if candidate.strip() and fnmatchcase(_NOT_COMPARED.sub("", command), pattern):
            return sum(map(len, texts)) + 1
    return 0
