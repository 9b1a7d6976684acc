"""Calls C libraries whose functions return 0 for success and write their results through pointers."""

import ctypes
from typing import TypeVar

from ci_gpu.devices.common.library_source import Handle, LibrarySource, Unsupported
from ci_gpu.devices.common.locate import find_library
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Absent, SourceError
from ci_gpu.devices.vendors import VENDORS_BY_NAME

_Out = TypeVar("_Out", bound="ctypes._CData")
_TEXT_BYTES = 256


class CallError(SourceError):
    """Raised when a C function returns an error code."""

    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} failed with {code}")
        self.code = code


class NativeLibrary:
    """A vendor's C library, loaded with ctypes."""

    def __init__(self, vendor_name: str, host: Host) -> None:
        """Loads the first of the vendor's libraries that can be loaded."""
        self._on_call = host.on_call
        names = VENDORS_BY_NAME[vendor_name].libraries
        failure: Exception = Absent(f"{names[0]} was not found")
        for name in filter(None, (find_library(name, host.environ) for name in names)):
            try:
                self._library = ctypes.CDLL(name)
                return
            except OSError as error:
                failure = SourceError(f"cannot load {name}: {error}")
        raise failure

    def call(self, function: str, *arguments: object) -> None:
        """Calls a function, and raises CallError if it fails or Unsupported if the library lacks it."""
        self._on_call()
        try:
            code = getattr(self._library, function)(*arguments)
        except AttributeError:
            raise Unsupported(f"the library has no {function}") from None
        if code:
            raise CallError(function, code)

    def get(self, kind: type[_Out], function: str, *arguments: object) -> _Out:
        """Calls a function whose last argument is an output pointer to a `kind`, and returns the output."""
        answer = kind()
        self.call(function, *arguments, ctypes.byref(answer))
        return answer

    def get_text(self, function: str, *arguments: object) -> str:
        """Calls a function whose last arguments are a buffer and its length, and returns the text."""
        buffer = ctypes.create_string_buffer(_TEXT_BYTES)
        self.call(function, *arguments, buffer, _TEXT_BYTES - 1)
        return buffer.value.decode(errors="replace")


class NativeSource(LibrarySource[Handle]):
    """A source whose library has no Python binding."""

    shut_down: str | None = None  # the name of the C function that `close` calls; set after initialization

    def open_library(self) -> None:
        """Loads the vendor's library as `self.library`."""
        self.library = NativeLibrary(self.vendor, self.host)

    def error_code(self, error: Exception) -> int | None:
        """Returns the code that the C function returned."""
        return error.code if isinstance(error, CallError) else None

    def close(self) -> None:
        """Calls the library's `shut_down` function, once."""
        if self.shut_down:
            self.optional(self.library.call, self.shut_down)
            self.shut_down = None
