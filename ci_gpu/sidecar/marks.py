"""Turns what the job has put in the inbox into records, and keeps track of which tests are running."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from ci_gpu.inprocess.constants import DIED
from ci_gpu.model.errors import Warn
from ci_gpu.model.meters import known
from ci_gpu.model.records import (
    ChildMemory,
    Collected,
    Counters,
    Failure,
    FailureKind,
    Mark,
    MarkKind,
    Packing,
    PythonProcess,
    Record,
    Runner,
    SeenIn,
    Task,
    TestTimer,
    UnseenWork,
)
from ci_gpu.system import procfs

MAX_NAME_CHARACTERS = 2000
_KINDS = get_args(MarkKind)
_FAILURE_KINDS = get_args(FailureKind)
_FAILURE_NUMBERS = [field for field, hint in Failure.__annotations__.items() if hint == int | None]
_MAX_RUNNING = 1024
_MAX_ROWS = 256
_MAX_WORD_CHARACTERS = 64
_MAX_UUID_CHARACTERS = 200
_MAX_SIZE = 1 << 62
_COUNTER_DEFAULTS = Counters()


def record_from(message: dict[str, Any], time_ns: int, warn: Warn) -> Record | None:
    """Builds a record from an inbox message, dropping invalid fields. Returns None for an unknown kind."""
    kind = message.get("kind")
    if kind in _KINDS:
        return _mark(message, time_ns, warn)
    if kind == "failure" and message.get("failure") in _FAILURE_KINDS:
        return failure_from(message, time_ns)
    if kind == "python_process" and _optional_text(message.get("process")):
        return _python_process(message, time_ns)
    if kind == "child_memory":
        return _child_memory(message, time_ns)
    if kind == "collected":
        return _collected(message, time_ns)
    if kind == "test_timer":
        return _test_timer(message, time_ns)
    if kind == "task" and (pid := _size(message.get("pid"))):
        return Task(time_ns, pid, _size(message.get("exit_status")))
    return None


def _collected(message: dict[str, Any], time_ns: int) -> Collected | None:
    process = _optional_text(message.get("process"))
    session = _optional_text(message.get("session"))
    test_count = _size(message.get("test_count"))
    if process is None or session is None or test_count is None:
        return None
    return Collected(time_ns, process, test_count, session)


def _test_timer(message: dict[str, Any], time_ns: int) -> TestTimer | None:
    process = _optional_text(message.get("process"))
    limit_ns = _size(message.get("limit_ns"))
    if process is None or not limit_ns:
        return None
    return TestTimer(time_ns, process, limit_ns, has_expired=message.get("has_expired") is True)


def _child_memory(message: dict[str, Any], time_ns: int) -> ChildMemory | None:
    get = message.get
    process = _optional_text(get("process"))
    test_process = _optional_text(get("test_process"))
    if process is None or test_process is None:
        return None
    return ChildMemory(
        time_ns,
        process,
        test_process,
        _counters(get("counters")),
        has_exited=get("has_exited") is True,
        may_skip=get("may_skip") is True,
    )


def _python_process(message: dict[str, Any], time_ns: int) -> PythonProcess:
    get = message.get
    return PythonProcess(
        time_ns,
        _text(get("process"), _MAX_WORD_CHARACTERS),
        parent=_optional_text(get("parent")),
        rank=_size(get("rank")),
        world_size=_size(get("world_size")),
        test_process=_optional_text(get("test_process")),
        has_script_gone_on=get("has_script_gone_on") is True,
        last_failed_pid=_size(get("last_failed_pid")),
        is_tox=get("is_tox") is True,
    )


def failure_from(message: dict[str, Any], time_ns: int) -> Failure:
    """Builds a record from the fields of a failure, dropping invalid ones."""
    get = message.get
    numbers: dict[str, Any] = {field: _size(get(field)) for field in _FAILURE_NUMBERS}
    return Failure(
        time_ns,
        message["failure"],
        test=_text(get("name"), MAX_NAME_CHARACTERS),
        process=_optional_text(get("process")),
        counters=next(iter(_counters([get("counters")])), None),
        fixture_ticks=_pairs(get("fixture_ticks")),
        seen_in=message["seen_in"] if get("seen_in") in get_args(SeenIn) else "test",
        may_be_caught=get("may_be_caught") is True,
        is_in_failed_test=get("is_in_failed_test") is True,
        is_about_other_process=get("is_about_other_process") is True,
        is_ignored=get("is_ignored") is True,
        is_check_of_process=get("is_check_of_process") is True,
        is_guess=get("is_guess") is True,
        missing_ranks=_numbers(get("missing_ranks")),
        pids_under_python=_numbers(get("pids_under_python")),
        survived_pids=_numbers(get("survived_pids")),
        **numbers,
    )


def _mark(message: dict[str, Any], time_ns: int, warn: Warn) -> Mark:
    name = _text(message.get("name"), MAX_NAME_CHARACTERS + 1)
    if len(name) > MAX_NAME_CHARACTERS:
        warn(f"the name of a phase or test was cut at {MAX_NAME_CHARACTERS} characters")
    # Most marks have few fields, so only those that were sent are checked.
    fields = {key: _MARK_FIELDS[key](value) for key, value in message.items() if key in _MARK_FIELDS}
    return Mark(time_ns, message["kind"], name[:MAX_NAME_CHARACTERS], **fields)


def _rows(value: object) -> list[list[Any]]:
    """Returns the items of a list that are themselves lists, or an empty list for any other value."""
    if type(value) is not list:
        return []
    return [row for row in value[:_MAX_ROWS] if type(row) is list]


def _numbers(value: object) -> tuple[int, ...]:
    return tuple(known(map(_size, value))) if type(value) is list else ()


def _pairs(value: object) -> tuple[tuple[int, ...], ...]:
    pairs = [tuple(row) for row in _rows(value) if len(row) == 2]
    return tuple(pair for pair in pairs if None not in map(_size, pair))


def _counters(value: object) -> tuple[Counters, ...]:
    """Reads counters, each of which comes as a list of its fields."""
    return tuple(Counters(*map(_counter_field, row, _COUNTER_DEFAULTS)) for row in _rows(value))


def _counter_field(value: object, default: object) -> Any:
    """Returns the value if it is valid for a field with this default's type, or else an empty value."""
    if type(default) is str:
        return _text(value, _MAX_WORD_CHARACTERS)
    if type(default) is bool:
        return value is True
    if type(default) is tuple:
        return _pairs(value)
    return default if _size(value) is None else value


def _size(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < _MAX_SIZE else None


def _text(value: object, max_characters: int) -> str:
    """Returns a text cut to length, or "" for any other value."""
    if not isinstance(value, str):
        return ""
    if value.isascii():  # the fast path, which saves two copies
        return value[:max_characters]
    # Replace lone surrogates, which represent undecodable bytes and which encoders reject.
    return value[:max_characters].encode(errors="replace").decode()


def _optional_text(value: object, max_characters: int = _MAX_WORD_CHARACTERS) -> str | None:
    return _text(value, max_characters) or None


def _flag(value: object) -> bool:
    return value is True


def _one_of(choices: tuple[str, ...], value: object) -> object:
    return value if value in choices else None


# For each optional field of a mark, the function that gives its value, or its default for an invalid value.
_MARK_FIELDS: dict[str, Callable[[object], Any]] = {
    "process": _optional_text,
    "outcome": _optional_text,
    "framework_peak_bytes": _size,
    "counters": _counters,
    "has_cache": _flag,
    "sets_up_shared": _flag,
    "fixture_ticks": _pairs,
    "packing": partial(_one_of, get_args(Packing)),
    "booked_need_bytes": _size,
    "first_uuid": partial(_optional_text, max_characters=_MAX_UUID_CHARACTERS),
    "left_torch_idle": _flag,
    "shares_process": _flag,
    "unseen_work": partial(_one_of, get_args(UnseenWork)),
    "rank": _size,
    "session": _optional_text,
    "runner": lambda value: value if value in get_args(Runner) else "pytest",
}


class RunningTests:
    """The tests that have started and not ended. The object is truthy while there are any."""

    def __init__(self) -> None:
        self._names: dict[str | None, str] = {}  # by process, which runs one test at a time
        self._is_visible: dict[str | None, bool] = {}  # by process: whether this PID namespace can see it

    def __bool__(self) -> bool:
        return bool(self._names)

    def name_in(self, process: str | None) -> str:
        """Returns the test that a process is running, or "" if there is none."""
        return self._names.get(process, "") if process else ""

    def note(self, mark: Mark) -> None:
        """Updates the running tests from a `test_start` or `test_end` mark."""
        if mark.kind == "test_start":
            self._start(mark.process, mark.name)
        elif mark.kind == "test_end":
            process = mark.process
            if process is None:  # xdist's controller knows a crashed worker's test by its name alone
                process = next((runner for runner, name in self._names.items() if name == mark.name), None)
            self._names.pop(process, None)

    def _start(self, process: str | None, name: str) -> None:
        if len(self._names) >= _MAX_RUNNING:
            return
        self._names[process] = name
        if process in self._is_visible:
            return
        if len(self._is_visible) > 2 * _MAX_RUNNING:
            self._is_visible = {
                known: visible for known, visible in self._is_visible.items() if known in self._names
            }
        self._is_visible[process] = _is_running(process)

    def dead_processes(self) -> list[str | None]:
        """Returns the processes that have died during a test, among those visible in this PID namespace."""
        return [process for process in self._names if self._is_visible[process] and not _is_running(process)]

    def ends_for(self, dead_processes: list[str | None], time_ns: int) -> list[Mark]:
        """Returns the `test_end` marks that these dead processes could not send themselves."""
        return [
            Mark(time_ns, "test_end", self._names[process], process, DIED)
            for process in dead_processes
            if process in self._names
        ]


def _is_running(identity: str | None) -> bool:
    """Whether the process that has this `procfs.identity` can be seen running."""
    if identity is None:
        return False
    pid, _, start_ticks = identity.partition(":")
    process = procfs.running_stat(int(pid)) if pid.isdecimal() else None
    if process is None:
        return False
    return str(process.start_ticks) == start_ticks
