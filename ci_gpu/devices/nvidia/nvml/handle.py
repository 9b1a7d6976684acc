"""Turns NVML's errors into missing figures and statuses, and remembers what is not worth asking again."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from ci_gpu.devices.host import Host
from ci_gpu.devices.source import SourceError
from ci_gpu.model.metrics import Status

_Question = tuple[str, int | None]

_DENIED_RETRY_S = 60
_NO_SUCH_FUNCTION = (
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    26,  # DEPRECATED, for which older bindings have no name
)
_UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, *_NO_SUCH_FUNCTION)
_DENIED = (pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_OPERATING_SYSTEM)
_NOT_NOW = (
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_INSUFFICIENT_SIZE,
    pynvml.NVML_ERROR_TIMEOUT,
    pynvml.NVML_ERROR_NO_DATA,
    pynvml.NVML_ERROR_NOT_READY,
)
_DRIVER_GONE = (
    pynvml.NVML_ERROR_UNINITIALIZED,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
)
_STATUSES: dict[int, Status | None] = {
    **dict.fromkeys((pynvml.NVML_SUCCESS, *_UNSUPPORTED, *_NOT_NOW)),
    pynvml.NVML_ERROR_OPERATING_SYSTEM: None,  # a sandbox blocks this one call, and the card is well
    pynvml.NVML_ERROR_NO_PERMISSION: "denied",
    pynvml.NVML_ERROR_GPU_IS_LOST: "lost",
    pynvml.NVML_ERROR_RESET_REQUIRED: "lost",
}


class Session(NamedTuple):
    """What all calls into the open library share."""

    library: ctypes.CDLL
    host: Host
    now_s: Callable[[], float]


class Handle:
    """What calls are made on: a device, an event set, or with no `pointer` the library itself."""

    def __init__(self, session: Session, *pointer: Any) -> None:
        self.session = session
        self.now_s = session.now_s
        self._on_call = session.host.on_call
        self.pointer = pointer
        self.error: int = pynvml.NVML_SUCCESS  # of the last call
        self._refused: dict[_Question, tuple[int, float]] = {}  # the error, and when to try again

    @property
    def status(self) -> Status | None:
        """What the last call says about the device."""
        return _STATUSES.get(self.error, "error")

    @property
    def lacks_function(self) -> bool:
        """Whether the last call is unknown to this driver or binding, so that an older one may do."""
        return self.error in _NO_SUCH_FUNCTION

    def ask(self, function: str, *arguments: Any) -> Any:
        """The answer of the binding's function, or None with `error` set."""
        if self._refused and self.is_refused(function, *arguments):
            return None
        self.error = pynvml.NVML_SUCCESS
        self._on_call()
        try:
            return getattr(pynvml, function, _missing)(*self.pointer, *arguments)
        except pynvml.NVMLError as error:
            self.fail(error.value, function, arguments)
        except UnicodeDecodeError:  # some drivers for WSL2 give junk names
            self.fail(pynvml.NVML_ERROR_NOT_SUPPORTED, function, arguments)
        return None

    def call(self, function: str, *arguments: Any) -> bool:
        """Calls the C function itself, for those that the binding would call twice. Sets `error`."""
        if self._refused and self.is_refused(function, *arguments):
            return False
        self.error = pynvml.NVML_SUCCESS
        self._on_call()
        if error := self.symbol(function)(*self.pointer, *arguments):
            self.fail(error, function, arguments)
        return not error

    def symbol(self, function: str) -> Callable[..., int]:
        return getattr(self.session.library, function, lambda *_: pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    def is_refused(self, function: str, *arguments: Any) -> bool:
        """Whether asking would be in vain. If so, it sets `error`."""
        error, retry_s = self._refused.get(_question(function, arguments), (0, 0.0))
        if not error or (retry_s != math.inf and self.now_s() >= retry_s):
            return False
        self.error = error
        return True

    def fail(self, error: int, function: str, arguments: tuple[Any, ...] = ()) -> None:
        if error in _DRIVER_GONE:
            raise SourceError(f"NVML: {pynvml.NVMLError(error)}") from None
        self.error = error
        if error in _UNSUPPORTED or error in _DENIED:
            retry_s = self.now_s() + _DENIED_RETRY_S if error in _DENIED else math.inf
            self._refused[_question(function, arguments)] = (error, retry_s)


def _question(function: str, arguments: tuple[Any, ...]) -> _Question:
    """A first argument that is a number picks a version, a counter or a slice, each refused on its own."""
    return function, arguments[0] if arguments and isinstance(arguments[0], int) else None


def _missing(*_: Any) -> None:
    raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


class Every:
    """Paces what is too slow to ask at each tick. It is due at once."""

    def __init__(self, period_s: float, now_s: Callable[[], float]) -> None:
        self._period_s = period_s
        self._now_s = now_s
        self._last_s = -math.inf

    def is_due(self) -> bool:
        now_s = self._now_s()
        if now_s - self._last_s < self._period_s:
            return False
        self._last_s = now_s
        return True
