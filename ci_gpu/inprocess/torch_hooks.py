"""Stands between the job and PyTorch's counters, so that neither notices the other's resets.

Every public function of `torch.cuda`, `torch.xpu` and `torch.accelerator` that reads or resets a counter
ends in one of a few functions of `torch._C`, which it looks up at each call. Wrapping those also covers
names that a test module imported earlier.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import wraps
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Callable, NamedTuple, Protocol

_finalize = weakref.finalize


class CounterFunctions(NamedTuple):
    """The names of one back end's functions, or the functions themselves."""

    read: Any
    reset_peaks: Any
    reset_sums: Any
    empty_cache: Any


_NATIVE_NAMES = {
    "cuda": CounterFunctions(  # ROCm goes by this name too
        "_cuda_memoryStats",
        "_cuda_resetPeakMemoryStats",
        "_cuda_resetAccumulatedMemoryStats",
        "_cuda_emptyCache",
    ),
    "xpu": CounterFunctions(
        "_xpu_memoryStats", "_xpu_resetPeakMemoryStats", "_xpu_resetAccumulatedMemoryStats", "_xpu_emptyCache"
    ),
    "accelerator": CounterFunctions(
        "_accelerator_getDeviceStats", "_accelerator_resetPeakStats", "_accelerator_resetAccumulatedStats", ""
    ),
}
# A back end that an extension adds, as Intel's did for XPU, has only these.
_PUBLIC_NAMES = CounterFunctions(
    "memory_stats_as_nested_dict", "reset_peak_memory_stats", "reset_accumulated_memory_stats", "empty_cache"
)


class Listener(Protocol):
    """What `TorchHooks` tells of the job's own calls to PyTorch. None of its methods raises."""

    def restore_peaks(self, ordinal: int, stats: Any) -> None:
        """The job is about to get these stats."""

    def before_reset(self) -> None:
        """The job is about to reset a counter."""

    def after_reset(self, ordinal: int, *, of_peaks: bool) -> None:
        """The job has reset a device's peaks or sums."""

    def before_capture(self) -> None:
        """The job is about to capture a CUDA graph."""

    def after_capture(self) -> Callable[[], None]:
        """The job has captured one. Returns what to call when that graph is gone."""


class TorchHooks:
    """Wraps PyTorch's counter functions in one process, and keeps the originals for ci-gpu's own use."""

    def __init__(self, listener: Listener) -> None:
        self.originals: dict[str, CounterFunctions] = {}  # by back end
        self._listener = listener
        self._has_graphs = False

    def wrap_native(self, native: ModuleType) -> None:
        """Wraps the functions of `torch._C`, as far as this build has them and that is not done yet."""
        for backend, names in _NATIVE_NAMES.items():
            self._wrap(backend, native, names, ordinal_of=int)

    def wrap_public(self, backend: str, module: Any) -> None:
        """Wraps the public functions of a back end that has none in `torch._C`."""

        def ordinal_of(device: object) -> int:
            index = str(device).rpartition(":")[2]
            return int(index) if index.isdecimal() else int(module.current_device())

        self._wrap(backend, module, _PUBLIC_NAMES, ordinal_of)

    def wrap_graphs(self, graph_class: Any) -> None:
        """Wraps the start and the end of a capture by `torch.cuda.CUDAGraph`."""
        begin = real_function(graph_class, "capture_begin")
        end = real_function(graph_class, "capture_end")
        if self._has_graphs or not begin or not end:
            return
        self._has_graphs = True
        listener = self._listener

        @wraps(begin)
        def capture_begin(*args: Any, **kwargs: Any) -> Any:
            listener.before_capture()
            return begin(*args, **kwargs)

        @wraps(end)
        def capture_end(graph: object, *args: Any, **kwargs: Any) -> Any:
            try:
                return end(graph, *args, **kwargs)
            finally:
                on_free = listener.after_capture()
                with suppress(TypeError):
                    _finalize(graph, on_free).atexit = False

        graph_class.capture_begin = capture_begin
        graph_class.capture_end = capture_end

    def _wrap(
        self, backend: str, holder: Any, names: CounterFunctions, ordinal_of: Callable[[Any], int]
    ) -> None:
        if backend in self.originals:
            return
        originals = CounterFunctions(*(real_function(holder, name) for name in names))
        if not originals.read or not originals.reset_peaks:
            return
        self.originals[backend] = originals
        listener = self._listener

        def after(original: Callable[..., Any], notify: Callable[[int, Any], None], *, is_reset: bool) -> Any:
            @wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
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

        setattr(holder, names.read, after(originals.read, listener.restore_peaks, is_reset=False))
        setattr(holder, names.reset_peaks, after(originals.reset_peaks, peaks_were_reset, is_reset=True))
        if originals.reset_sums:
            setattr(holder, names.reset_sums, after(originals.reset_sums, sums_were_reset, is_reset=True))


def real_function(holder: object, name: str) -> Callable[..., Any] | None:
    """One of a framework's own functions. None if there is none of that name, or a test has replaced it."""
    function = getattr(holder, "__dict__", {}).get(name)
    if type(function) is BuiltinFunctionType:
        return function
    if type(function) is not FunctionType:
        return None
    module = str(function.__globals__.get("__name__"))
    is_frameworks = module.partition(".")[0] in ("torch", "intel_extension_for_pytorch", "jax")
    is_earlier_sessions = module.endswith(".torch_hooks")  # as when a program calls `pytest.main` twice
    return function if is_frameworks or is_earlier_sessions else None
