"""Tells whether an exception is about another process, so that an error in that process can be its cause.

A test or a script survives many errors of its subprocesses, and provokes some on purpose. Such an error
explains a failure only if the failure is a lost connection, a wait in vain or a check of the process itself,
or if the process has failed unnoticed.
"""

from __future__ import annotations

import ast
import os
import re
from contextlib import suppress
from functools import lru_cache
from subprocess import SubprocessError
from traceback import walk_tb
from types import FrameType
from typing import Callable, Iterator
from warnings import catch_warnings, simplefilter  # bound now, since a test may mock `warnings`

from .endings import CRASH_SIGNALS
from .mailbox import read_bytes
from .real import calls

# The classes, by name, with which libraries report a peer that is gone, silent or broken.
_LOST_PEER_CLASS = (
    r"\w*Connect(?:ion|or)?\w*Error|BrokenPipeError|EOFError|\w*Disconnected\w*|\w*Timeout(?:Error|Expired)?"
    r"|Empty|URLError|ChunkedEncodingError|RemoteProtocolError|ReadError|IncompleteRead|InternalServerError"
    r"|\w*(?:Dead|Died)Error|\w*RpcError|Dist(?:Network|Store)Error"
)
_PEER = r"(?:server|worker|(?:sub)?proc(?:ess)?|child|engine|rank|command)(?:es|s|proc)?\b"
_LOST_PEER_WORDS = (
    rf"(?i:\b(?:error|exception)(?: raised)? (?:in|on|from) {_PEER}|\b{_PEER}[^.\n]{{0,40}}?"
    r"\b(?:died|dead|crashed|exited|ended|terminated|failed|raised|gone"
    r"|not (?:start|come|become|ready|running))"
    r"|\b(?:waiting for|start|launch)(?: the)? (?:server|worker|engine)"
    r"|(?:\b(?:not|never|failed to)|n't) (?:be |bec[ao]me )?(?:ready|healthy|reachable|respond|c[ao]me up)"
    r"|\bhealth[ _]?check|\bunhealthy|\bunreachable|\bconnection refused|\btimed out\b"
    r"|\b5\d\d Server Error|Error:? '?5\d\d\b)"
)
# For an exception's line in a traceback.
LOST_PEER = re.compile(rf"\b(?:{_LOST_PEER_CLASS})(?::|$)|{_LOST_PEER_WORDS}")
_CLASS = re.compile(_LOST_PEER_CLASS)
_WORDS = re.compile(_LOST_PEER_WORDS)

# What a process object tells of its fate, and the functions that run a command and return its status.
_STATUS_ATTRIBUTES = ("returncode", "exitcode", "poll", "wait", "is_alive")
_RUNNING_FUNCTIONS = ("call", "system", "waitpid", "getstatusoutput")
# Functions and variables with such names tell whether a server answers, as in `assert wait_for_health(url)`.
_HEALTH_NAME = re.compile(
    r"(?i)(?:^|_)(?:health[yz]?|ready|alive|is_up|server_up|for_(?:server|port))(?:_|$)"
)
_PROCESS_NAMES = re.compile(
    rb"returncode|exitcode|\.(?:poll|wait|is_alive|system)\b|subprocess|waitpid"
    rb"|status_code|health|ready|alive|_up\b|for_(?:server|port)"
)
_MAX_CACHED_FILES = 4
_UNKNOWN = object()


def is_about_other_process(error: BaseException) -> bool:
    """Whether the exception says that another process has failed, or comes from a check of one."""
    if any(_CLASS.fullmatch(each.__name__) for each in type(error).__mro__):
        return not _is_refusal(error)
    first_line = str(error).partition("\n")[0]
    # pytest's own words for an assertion show values, which can be any text.
    if not first_line.startswith("assert ") and _WORDS.search(first_line):
        return True
    with suppress(Exception):
        return _comes_from_check(error, _looks_at_server) or _comes_from_check(error, _looks_at_process)
    return False


def is_check_of_process(error: BaseException) -> bool:
    """Whether the exception comes from the status of a process, and not only from a process's silence."""
    with suppress(Exception):
        return isinstance(error, SubprocessError) or _comes_from_check(error, _looks_at_process)
    return False


def has_child() -> bool:
    """Whether this process has a child that runs, or whose status nobody has collected."""
    with suppress(OSError):
        calls.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def unnoticed_failure() -> int | None:
    """The exit code of a child that has failed or crashed, if nobody has collected its status yet.

    A test that provokes an error waits for the process. A crash gives the negative number of its signal.
    """
    with suppress(OSError):
        # WNOWAIT leaves the child's status for the job to collect.
        child = calls.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if child and child.si_code == os.CLD_EXITED:
            return child.si_status or None
        if child and child.si_status in CRASH_SIGNALS:
            return -int(child.si_status)
    return None


def _is_refusal(error: BaseException) -> bool:
    """Whether a server has answered with a client's error, and so is alive."""
    return isinstance(error, OSError) and getattr(error, "code", None) in range(400, 500)


def _comes_from_check(error: BaseException, looks_at: Callable[[ast.AST, dict[str, object]], bool]) -> bool:
    """Whether `looks_at` holds for any part of the statement that failed, or of a condition around it."""
    places = [place for place in walk_tb(error.__traceback__) if not _is_of_runner(place[0])]
    frame, line_number = places[-1]
    module = _parsed(frame.f_code.co_filename)
    if module is None:
        return False
    scope, conditions = _conditions_at(module, line_number)
    variables = {**frame.f_globals, **frame.f_locals}
    for condition in conditions:
        for expression in (condition, *_sources_of(condition, scope, line_number)):
            for node in ast.walk(expression):
                if looks_at(node, variables):
                    return True
    return False


def _is_of_runner(frame: FrameType) -> bool:
    """Whether a frame is one of those in `assertEqual` or `pytest.fail` that tracebacks hide."""
    return "__unittest" in frame.f_globals or "__tracebackhide__" in frame.f_code.co_varnames


@lru_cache(maxsize=_MAX_CACHED_FILES)
def _parsed(path: str) -> ast.Module | None:
    """A file's syntax tree. None if the file has nothing to do with processes, which saves parsing it."""
    source = read_bytes(path)
    if not _PROCESS_NAMES.search(source):
        return None
    with catch_warnings():
        simplefilter("ignore")  # Python has already warned of the file's faults
        return ast.parse(source)


def _conditions_at(module: ast.Module, line_number: int) -> tuple[ast.AST, list[ast.expr]]:
    """Returns the function that has a line, and the expressions that decided that the line would fail."""
    scope: ast.AST = module
    guard: list[ast.expr] = []
    statement = None
    for node in _statements_at(module, line_number):
        statement = node
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            scope = node
            guard = []
        elif isinstance(node, (ast.If, ast.While)):
            guard = [node.test]
    return scope, _conditions_of(statement, guard)


def _conditions_of(statement: ast.AST | None, guard: list[ast.expr]) -> list[ast.expr]:
    """What made a statement fail. `guard` has the condition of the nearest `if` or `while` around it."""
    if isinstance(statement, ast.Assert):
        always_fails = isinstance(statement.test, ast.Constant)  # `assert False`
        return guard if always_fails else [statement.test]
    if isinstance(statement, ast.Raise):
        return [*guard, statement.exc] if statement.exc else guard
    call = getattr(statement, "value", None)
    if not isinstance(call, ast.Call):
        return []
    name = getattr(call.func, "attr", getattr(call.func, "id", ""))
    if name == "fail":
        return [*guard, *call.args]
    if name.startswith("assert"):
        return call.args[:2]  # the operands of `assertEqual` and the like, without the message
    return []


def _statements_at(parent: ast.AST, line_number: int) -> Iterator[ast.AST]:
    """Yields the statements and handlers that have a line, the outermost first."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, (ast.stmt, ast.excepthandler)):
            last_line_number = node.end_lineno or node.lineno
            if node.lineno <= line_number <= last_line_number:
                yield node
                yield from _statements_at(node, line_number)


def _sources_of(condition: ast.expr, scope: ast.AST, line_number: int) -> Iterator[ast.expr]:
    """Yields what each variable of a condition was last given, as in `status = child.wait()`."""
    names = {node.id for node in ast.walk(condition) if isinstance(node, ast.Name)}
    assignments = [node for node in ast.walk(scope) if isinstance(node, ast.Assign)]
    for assignment in sorted(assignments, key=lambda node: -node.lineno):
        targets = [node for target in assignment.targets for node in ast.walk(target)]
        assigned = names.intersection(node.id for node in targets if isinstance(node, ast.Name))
        if assigned and assignment.lineno < line_number:
            names -= assigned
            yield assignment.value


def _looks_at_process(node: ast.AST, variables: dict[str, object]) -> bool:
    """Whether an expression asks for the status or the answer of a process that has not succeeded."""
    if not isinstance(node, ast.Attribute):
        return False
    if node.attr in _RUNNING_FUNCTIONS:
        return getattr(node.value, "id", "") in ("os", "subprocess")
    if node.attr not in (*_STATUS_ATTRIBUTES, "stdout"):
        return False
    owner = _value_of(node.value, variables)
    if owner is _UNKNOWN:
        return node.attr != "stdout"
    attributes = getattr(owner, "__dict__", {})
    # `multiprocessing` keeps the status in `_popen`, and `asyncio` behind a property.
    status = getattr(attributes.get("_popen", owner), "returncode", 0)
    is_pipe = "pid" in attributes  # The output of a finished command may be checked whatever its status.
    return status != 0 and (is_pipe or node.attr != "stdout")


def _looks_at_server(node: ast.AST, variables: dict[str, object]) -> bool:
    """Whether an expression asks if a server is well, or for an HTTP status that says that it is not."""
    if not isinstance(node, (ast.Name, ast.Attribute)):
        return False
    name = node.id if isinstance(node, ast.Name) else node.attr
    value = _value_of(node, variables)
    if name == "status_code":
        return isinstance(value, int) and value >= 500
    if name in _STATUS_ATTRIBUTES or value is True:
        return False
    return _HEALTH_NAME.search(name) is not None


def _value_of(node: ast.expr, variables: dict[str, object]) -> object:
    """The value of `name` or `name.attribute`. Nothing is called, so any other expression is unknown."""
    if isinstance(node, ast.Name):
        return variables.get(node.id, _UNKNOWN)
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(node.value, variables), "__dict__", {}).get(node.attr, _UNKNOWN)
    return _UNKNOWN
