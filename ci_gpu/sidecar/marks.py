"""Checks what the job put in the inbox, and keeps track of which tests are running."""

from typing import Any, get_args

from ci_gpu.inprocess.constants import DIED
from ci_gpu.model.errors import Warn
from ci_gpu.model.records import Counters, Failure, FailureKind, Mark, MarkKind, Packing
from ci_gpu.system import procfs

MAX_NAME_CHARACTERS = 2000
_KINDS = get_args(MarkKind)
_FAILURE_KINDS = get_args(FailureKind)
_PACKINGS = get_args(Packing)
_MAX_RUNNING = 1024
_MAX_COUNTERS = 256
_COUNTER_DEFAULTS = Counters()


def record_from(message: dict[str, Any], time_ns: int, warn: Warn) -> Mark | Failure | None:
    get = message.get
    if get("kind") == "failure" and get("failure") in _FAILURE_KINDS:
        fields: dict[str, Any] = {
            name: _size(get(name)) for name in Failure._fields if name.endswith("_bytes")
        }
        fields["counters"] = next(iter(_counters([get("counters")])), None)
        fields["fixture_ticks"] = _ticks(get("fixture_ticks"))
        test = _text(get("name"), MAX_NAME_CHARACTERS) or ""
        return Failure(time_ns, message["failure"], test, _text(get("process"), 64), **fields)
    if get("kind") not in _KINDS:
        return None
    name = _text(get("name"), MAX_NAME_CHARACTERS + 1) or ""
    if len(name) > MAX_NAME_CHARACTERS:
        warn(f"the name of a phase or test was cut at {MAX_NAME_CHARACTERS} characters")
    return Mark(
        time_ns,
        message["kind"],
        name[:MAX_NAME_CHARACTERS],
        process=_text(get("process"), 64),
        outcome=_text(get("outcome"), 64),
        framework_peak_bytes=_size(get("framework_peak_bytes")),
        counters=_counters(get("counters")),
        has_cache=get("has_cache") is True,
        sets_up_shared=get("sets_up_shared") is True,
        fixture_ticks=_ticks(get("fixture_ticks")),
        packing=get("packing") if get("packing") in _PACKINGS else None,
        booked_need_bytes=_size(get("booked_need_bytes")),
        first_uuid=_text(get("first_uuid"), 200),
        left_torch_idle=get("left_torch_idle") is True,
    )


def _ticks(values: object) -> tuple[tuple[int, ...], ...]:
    pairs = [pair for pair in values[:_MAX_COUNTERS] if type(pair) is list] if type(values) is list else []
    return tuple(tuple(pair) for pair in pairs if len(pair) == 2 and None not in map(_size, pair))


def _counters(values: object) -> tuple[Counters, ...]:
    """Each comes as a list of its fields."""
    rows = [row for row in values[:_MAX_COUNTERS] if type(row) is list] if type(values) is list else []
    return tuple(Counters(*map(_like, row, _COUNTER_DEFAULTS)) for row in rows)


def _like(value: Any, default: object) -> Any:
    """The value, if it can stand in a field that has this default."""
    if type(default) is str:
        return _text(value, 64) or ""
    if type(default) is bool:
        return value is True
    return default if _size(value) is None else value


def _size(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 62 else None


def _text(value: object, most: int) -> str | None:
    """Without the lone surrogates that stand for undecodable bytes, which no encoder takes."""
    return value[:most].encode(errors="replace").decode() if value and isinstance(value, str) else None


class RunningTests:
    """It is true while any test runs."""

    def __init__(self) -> None:
        self._names: dict[str | None, str] = {}  # by process, which runs one test at a time
        self._is_visible: dict[str | None, bool] = {}  # from this PID namespace

    def __bool__(self) -> bool:
        return bool(self._names)

    def note(self, mark: Mark) -> None:
        process = mark.process
        if mark.kind == "test_start" and len(self._names) < _MAX_RUNNING:
            self._names[process] = mark.name
            if process not in self._is_visible:
                if len(self._is_visible) > 2 * _MAX_RUNNING:
                    self._is_visible = {p: seen for p, seen in self._is_visible.items() if p in self._names}
                self._is_visible[process] = _is_running(process)
        elif mark.kind == "test_end":
            if process is None:  # xdist's controller knows a crashed worker's test by its name alone
                process = next((p for p, name in self._names.items() if name == mark.name), None)
            self._names.pop(process, None)

    def dead_processes(self) -> list[str | None]:
        return [process for process in self._names if self._is_visible[process] and not _is_running(process)]

    def ends_for(self, dead_processes: list[str | None], time_ns: int) -> list[Mark]:
        """The marks that these processes could not send themselves."""
        return [
            Mark(time_ns, "test_end", self._names[process], process, DIED)
            for process in dead_processes
            if process in self._names
        ]


def _is_running(identity: str | None) -> bool:
    pid, _, start_ticks = (identity or "").partition(":")
    process = procfs.stat(int(pid)) if pid.isdecimal() else None
    return process is not None and not process.ended and str(process.start_ticks) == start_ticks
