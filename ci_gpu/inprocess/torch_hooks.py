"""Wraps PyTorch's counter functions, so that resets by the job and by ci-gpu do not affect each other.

Every public function of `torch.cuda`, `torch.xpu` and `torch.accelerator` that reads or resets a counter
calls one of a few functions of `torch._C`, which it looks up at each call. So wrapping those few also covers
public functions that a test module imported earlier.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import wraps
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Callable, NamedTuple, Protocol, TypeVar

from .saved_peaks import Stats

_Result = TypeVar("_Result")
_finalize = weakref.finalize


class _CounterNames(NamedTuple):
    """The names of one back end's functions."""

    read: str
    reset_peaks: str
    reset_sums: str
    empty_cache: str


class CounterFunctions(NamedTuple):
    """The functions of one back end that ci-gpu calls itself. The first two take a device's ordinal."""

    read: Callable[[int], Stats]
    reset_peaks: Callable[[int], None]
    empty_cache: Callable[[], None] | None


_NATIVE_NAMES = {
    "cuda": _CounterNames(  # ROCm also uses these names
        "_cuda_memoryStats",
        "_cuda_resetPeakMemoryStats",
        "_cuda_resetAccumulatedMemoryStats",
        "_cuda_emptyCache",
    ),
    "xpu": _CounterNames(
        "_xpu_memoryStats", "_xpu_resetPeakMemoryStats", "_xpu_resetAccumulatedMemoryStats", "_xpu_emptyCache"
    ),
    "accelerator": _CounterNames(
        "_accelerator_getDeviceStats", "_accelerator_resetPeakStats", "_accelerator_resetAccumulatedStats", ""
    ),
}
# A back end that is added by an extension, as Intel's was for XPU, has only these public functions.
_PUBLIC_NAMES = _CounterNames(
    "memory_stats_as_nested_dict", "reset_peak_memory_stats", "reset_accumulated_memory_stats", "empty_cache"
)


class Listener(Protocol):
    """Receives notice from `TorchHooks` of the job's own calls to PyTorch. None of its methods raises."""

    def restore_peaks(self, ordinal: int, stats: Stats) -> None:
        """Called before the job receives a device's statistics, which this method may modify."""

    def before_reset(self) -> None:
        """Called before the job resets a counter."""

    def after_reset(self, ordinal: int, *, of_peaks: bool) -> None:
        """Called after the job has reset a device's peaks, or else its accumulated totals."""

    def before_capture(self) -> None:
        """Called before the job captures a CUDA graph."""

    def after_capture(self) -> Callable[[], None]:
        """Called after the job has captured a CUDA graph. Returns a function to call when it is freed."""


class PassiveListener:
    """A listener for code that never resets a counter, and so has nothing to hide from the job."""

    def restore_peaks(self, ordinal: int, stats: Stats) -> None:
        """Does nothing."""

    def before_reset(self) -> None:
        """Does nothing."""

    def after_reset(self, ordinal: int, *, of_peaks: bool) -> None:
        """Does nothing."""

    def before_capture(self) -> None:
        """Does nothing."""

    def after_capture(self) -> Callable[[], None]:
        """Does nothing."""
        return lambda: None


class TorchHooks:
    """Wraps PyTorch's counter functions in one process, and keeps the originals for ci-gpu's own use."""

    def __init__(self, listener: Listener) -> None:
        self.originals: dict[str, CounterFunctions] = {}  # by back end
        self._listener = listener
        self._has_wrapped_graphs = False

    def wrap_native(self, native: ModuleType) -> None:
        """Wraps the counter functions of `torch._C` that this build has and that are not wrapped yet."""
        for backend, names in _NATIVE_NAMES.items():
            self._wrap(backend, native, names, ordinal_of=int)

    def wrap_public(self, backend: str, module: ModuleType) -> None:
        """Wraps the public functions of a back end that has none in `torch._C`."""

        def ordinal_of(device: object) -> int:
            index = str(device).rpartition(":")[2]
            return int(index) if index.isdecimal() else int(module.current_device())

        self._wrap(backend, module, _PUBLIC_NAMES, ordinal_of)

    def wrap_graphs(self, graph_class: object) -> None:
        """Wraps the start and the end of a capture by `torch.cuda.CUDAGraph`."""
        begin = real_function(graph_class, "capture_begin")
        end = real_function(graph_class, "capture_end")
        if self._has_wrapped_graphs or not begin or not end:
            return
        self._has_wrapped_graphs = True
        listener = self._listener

        @wraps(begin)
        def capture_begin(*args: object, **kwargs: object) -> object:
            listener.before_capture()
            return begin(*args, **kwargs)

        @wraps(end)
        def capture_end(graph: object, *args: object, **kwargs: object) -> object:
            try:
                return end(graph, *args, **kwargs)
            finally:
                on_free = listener.after_capture()
                with suppress(TypeError):
                    _finalize(graph, on_free).atexit = False

        for name, wrapper in ("capture_begin", capture_begin), ("capture_end", capture_end):
            setattr(graph_class, name, wrapper)

    def _wrap(
        self, backend: str, namespace: ModuleType, names: _CounterNames, ordinal_of: Callable[[Any], int]
    ) -> None:
        """Replaces one back end's counter functions with wrappers that notify the listener."""
        if backend in self.originals:
            return
        read, reset_peaks, reset_sums, empty_cache = (real_function(namespace, name) for name in names)
        if not read or not reset_peaks:
            return
        self.originals[backend] = CounterFunctions(read, reset_peaks, empty_cache)
        listener = self._listener

        def notifying(
            original: Callable[..., _Result], notify: Callable[[int, _Result], None], *, is_reset: bool
        ) -> Callable[..., object]:
            @wraps(original)
            def wrapper(*args: object, **kwargs: object) -> object:
                if is_reset:
                    listener.before_reset()
                result = original(*args, **kwargs)
                with suppress(Exception):
                    device = args[0] if args else kwargs.get("device")
                    notify(ordinal_of(device), result)
                return result

            return wrapper

        def peaks_were_reset(ordinal: int, _: None) -> None:
            listener.after_reset(ordinal, of_peaks=True)

        def sums_were_reset(ordinal: int, _: None) -> None:
            listener.after_reset(ordinal, of_peaks=False)

        setattr(namespace, names.read, notifying(read, listener.restore_peaks, is_reset=False))
        setattr(namespace, names.reset_peaks, notifying(reset_peaks, peaks_were_reset, is_reset=True))
        if reset_sums:
            setattr(namespace, names.reset_sums, notifying(reset_sums, sums_were_reset, is_reset=True))


def real_function(namespace: object, name: str) -> Callable[..., Any] | None:
    """Returns a framework's genuine function of this name, or None if it is missing or has been mocked."""
    function = getattr(namespace, "__dict__", {}).get(name)
    if type(function) is BuiltinFunctionType:
        return function
    if type(function) is not FunctionType:
        return None
    module = str(function.__globals__.get("__name__"))
    is_from_framework = module.partition(".")[0] in ("torch", "intel_extension_for_pytorch", "jax")
    # If a program calls `pytest.main` twice, the function is the wrapper from the earlier session.
    is_earlier_wrapper = module.endswith(".torch_hooks")
    return function if is_from_framework or is_earlier_wrapper else None
