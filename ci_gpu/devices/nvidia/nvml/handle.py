"""Makes calls into NVML, turning its errors into missing figures and statuses."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from ci_gpu.devices.host import Host
from ci_gpu.devices.source import SourceError
from ci_gpu.model.metrics import Status

_CallKey = tuple[str, int | None]  # a function's name, and its first argument if that is a number

_DENIED_RETRY_S = 60
_NO_SUCH_FUNCTION = (
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    26,  # DEPRECATED, for which older bindings have no name
)
_UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, *_NO_SUCH_FUNCTION)
_DENIED = (pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_OPERATING_SYSTEM)
_TRANSIENT = (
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
# The device status for each error code. The default is "error".
_STATUSES: dict[int, Status | None] = {
    **dict.fromkeys((pynvml.NVML_SUCCESS, *_UNSUPPORTED, *_TRANSIENT)),
    pynvml.NVML_ERROR_OPERATING_SYSTEM: None,  # a sandbox blocked this call; the card is healthy
    pynvml.NVML_ERROR_NO_PERMISSION: "denied",
    pynvml.NVML_ERROR_GPU_IS_LOST: "lost",
    pynvml.NVML_ERROR_RESET_REQUIRED: "lost",
}


class NvmlSession(NamedTuple):
    """The state shared by all calls into the open library."""

    library: ctypes.CDLL
    host: Host
    now_s: Callable[[], float]
    outputs: dict[object, Any]  # the buffers that `FastQuery` shares between devices, by C function


class Handle:
    """The target of NVML calls: a device, an event set, or the library itself if there is no `pointer`.

    Refused calls are remembered. An unsupported call is never retried, and a denied call is retried after a
    minute.
    """

    def __init__(self, session: NvmlSession, *pointer: object) -> None:
        self.session = session
        self.now_s = session.now_s
        self._on_call = session.host.on_call
        self.pointer = pointer
        self.error: int = pynvml.NVML_SUCCESS  # the result code of the last call
        self._refused: dict[_CallKey, tuple[int, float]] = {}  # the error, and when to try again

    @property
    def status(self) -> Status | None:
        """The device status implied by the last call's result."""
        return _STATUSES.get(self.error, "error")

    @property
    def is_unsupported(self) -> bool:
        """Whether the last call failed in a way that is never retried."""
        return self.error in _UNSUPPORTED

    @property
    def lacks_function(self) -> bool:
        """Whether the last call failed because the driver or binding lacks that function."""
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
        """Calls a C function directly, and returns whether it succeeded.

        This is for functions that the binding would call twice.
        """
        if self._refused and self.is_refused(function, *arguments):
            return False
        self.error = pynvml.NVML_SUCCESS
        self._on_call()
        error = getattr(self.session.library, function, _missing_symbol)(*self.pointer, *arguments)
        if error in _TRANSIENT:  # Each tick gets TIMEOUT for "no event", so this saves a call.
            self.error = error
        elif error:
            self.fail(error, function, arguments)
        return not error

    def symbol(self, function: str) -> Callable[..., int]:
        """Returns the library's C function, or a stand-in that fails if this driver lacks it."""
        return getattr(self.session.library, function, _missing_symbol)

    def is_refused(self, function: str, *arguments: object) -> bool:
        """Whether this call was refused earlier and is not yet due for a retry. If so, sets `error`."""
        refusal = self._refused.get(_call_key(function, arguments))
        if refusal is None:
            return False
        error, retry_s = refusal
        if self.now_s() >= retry_s:
            return False
        self.error = error
        return True

    def fail(self, error: int, function: str, arguments: tuple[object, ...] = ()) -> None:
        """Records a call's error. Raises SourceError if the error means that the driver is gone."""
        if error in _DRIVER_GONE:
            raise SourceError(f"NVML: {pynvml.NVMLError(error)}") from None
        self.error = error
        if error in _DENIED:
            self._refused[_call_key(function, arguments)] = (error, self.now_s() + _DENIED_RETRY_S)
        elif error in _UNSUPPORTED:
            self._refused[_call_key(function, arguments)] = (error, math.inf)


def _call_key(function: str, arguments: tuple[object, ...]) -> _CallKey:
    """Returns the key under which a refusal is remembered.

    A numeric first argument selects a version, a counter or a slice. Each can be refused separately, so the
    argument is part of the key.
    """
    first = arguments[0] if arguments else None
    return function, first if isinstance(first, int) else None


def _missing_symbol(*_: object) -> int:
    """Stands in for a C function that this driver lacks."""
    error: int = pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
    return error


def _missing(*_: object) -> None:
    """Stands in for a function that this release of the binding lacks."""
    raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
