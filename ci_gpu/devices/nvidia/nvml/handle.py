"""Makes calls into NVML, turning its errors into missing figures and statuses."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from ci_gpu.devices.host import Host
from ci_gpu.devices.source import SourceError
from ci_gpu.model.metrics import Status

_Question = tuple[str, int | None]  # a function, and its first argument if that is a number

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
# The status that an error gives the device. Any that is not here gives "error".
_STATUSES: dict[int, Status | None] = {
    **dict.fromkeys((pynvml.NVML_SUCCESS, *_UNSUPPORTED, *_NOT_NOW)),
    pynvml.NVML_ERROR_OPERATING_SYSTEM: None,  # a sandbox blocks this one call, and the card is well
    pynvml.NVML_ERROR_NO_PERMISSION: "denied",
    pynvml.NVML_ERROR_GPU_IS_LOST: "lost",
    pynvml.NVML_ERROR_RESET_REQUIRED: "lost",
}


class NvmlSession(NamedTuple):
    """What all calls into the open library share."""

    library: ctypes.CDLL
    host: Host
    now_s: Callable[[], float]


class Handle:
    """Something that NVML calls are made on: a device, an event set, or with no `pointer` the library.

    It remembers which calls were refused, and does not make them again: an unsupported one never, and a
    denied one not for a minute.
    """

    def __init__(self, session: NvmlSession, *pointer: object) -> None:
        self.session = session
        self.now_s = session.now_s
        self._on_call = session.host.on_call
        self.pointer = pointer
        self.error: int = pynvml.NVML_SUCCESS  # of the last call
        self._refused: dict[_Question, tuple[int, float]] = {}  # the error, and when to try again

    @property
    def status(self) -> Status | None:
        """The status that the last call's outcome gives the device."""
        return _STATUSES.get(self.error, "error")

    @property
    def lacks_function(self) -> bool:
        """Whether the last call is unknown to this driver or binding, so that an older one may do."""
        return self.error in _NO_SUCH_FUNCTION

    def ask(self, function: str, *arguments: object) -> Any:
        """Calls a function of the binding. Returns its answer, or None with `error` set."""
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

    def call(self, function: str, *arguments: object) -> bool:
        """Calls a C function directly, where the binding would call it twice. Returns whether it worked."""
        if self._refused and self.is_refused(function, *arguments):
            return False
        self.error = pynvml.NVML_SUCCESS
        self._on_call()
        if error := self.symbol(function)(*self.pointer, *arguments):
            self.fail(error, function, arguments)
        return not error

    def symbol(self, function: str) -> Callable[..., int]:
        """Returns the library's C function, or a stand-in that fails if this driver lacks it."""
        return getattr(self.session.library, function, lambda *_: pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    def is_refused(self, function: str, *arguments: object) -> bool:
        """Whether this call was refused before, and is not yet worth making again. If so, sets `error`."""
        refusal = self._refused.get(_question(function, arguments))
        if refusal is None:
            return False
        error, retry_s = refusal
        if self.now_s() >= retry_s:
            return False
        self.error = error
        return True

    def fail(self, error: int, function: str, arguments: tuple[object, ...] = ()) -> None:
        """Notes a call's error. Raises SourceError if it means that the driver has gone."""
        if error in _DRIVER_GONE:
            raise SourceError(f"NVML: {pynvml.NVMLError(error)}") from None
        self.error = error
        if error in _DENIED:
            self._refused[_question(function, arguments)] = (error, self.now_s() + _DENIED_RETRY_S)
        elif error in _UNSUPPORTED:
            self._refused[_question(function, arguments)] = (error, math.inf)


def _question(function: str, arguments: tuple[object, ...]) -> _Question:
    """Returns the key under which a refusal is remembered.

    A first argument that is a number picks a version, a counter or a slice, each refused on its own.
    """
    first = arguments[0] if arguments else None
    return function, first if isinstance(first, int) else None


def _missing(*_: object) -> None:
    """Stands in for a function that this release of the binding lacks."""
    raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
