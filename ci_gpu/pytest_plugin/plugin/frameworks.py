"""Finds the devices on which PyTorch or JAX allocates. Nothing here imports a framework, or starts one."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from functools import wraps
from itertools import repeat
from typing import Any, Callable, Iterator

from .peak_bounds import JaxBounds, TorchBounds
from .real import calls

# These keep memory that was freed, so the driver's figure for their process says nothing of a leak.
CACHING_MODULES = ("torch", "jax", "tensorflow", "cupy", "rmm", "paddle", "onnxruntime")
_MAX_DEVICES = 64


class Allocator:
    """One framework's allocator on one device."""

    def __init__(self, framework: str, ordinal: int, read: Callable[[], Any], bounds: Any) -> None:
        self.framework, self.ordinal, self.read, self.bounds = framework, ordinal, read, bounds
        self.uuid = self.pci_address = ""


class TorchAllocator(Allocator):
    """One of PyTorch's back ends, whose peak can be reset."""

    def __init__(self, backend: Any, ordinal: int) -> None:
        super().__init__(
            "torch", ordinal, lambda: backend.memory_stats_as_nested_dict(ordinal), TorchBounds()
        )
        self._backend = backend
        reset = backend.reset_peak_memory_stats
        self._reset = getattr(reset, "__wrapped__", reset)
        with suppress(Exception):  # older releases have neither
            properties = backend.get_device_properties(ordinal)
            self.uuid = str(properties.uuid)
            place = (properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id)
            self.pci_address = "{:04x}:{:02x}:{:02x}.0".format(*place)

    def reset_peak(self) -> None:
        self.bounds.hidden_peak_bytes = 0
        self._reset(self.ordinal)

    def empty_cache(self) -> None:
        self._backend.empty_cache()

    def peak_bytes(self) -> int:
        """Since `reset_peak`, also if the test has reset it too."""
        return max(int(self._backend.max_memory_allocated(self.ordinal)), int(self.bounds.hidden_peak_bytes))


class Frameworks:
    """Each allocator is found once, and joins `allocators`."""

    def __init__(self) -> None:
        self.allocators: list[Allocator] = []
        self._unfound: dict[str, list[int]] = {}  # by PyTorch's back end, once that has started
        self._has_jax = self.sees_resets = False
        self._get_context_state: Any = None
        self._flags, self._are_active = ctypes.byref(ctypes.c_uint()), (ctypes.c_int * _MAX_DEVICES)()
        self._states = [ctypes.byref(self._are_active, 4 * place) for place in range(_MAX_DEVICES)]

    def find(self) -> None:
        torch = sys.modules.get("torch")
        for name in ("cuda", "xpu") if torch else ():  # ROCm goes by the name of cuda
            try:
                if name not in self._unfound:
                    self._notice_start(torch, name)
                if self._unfound.get(name):
                    self._find_torch(torch, name)
            except Exception:
                continue
        if not self._has_jax and "jax" in sys.modules:
            with suppress(Exception):
                self.allocators += self._find_jax()

    def watch_resets(self) -> None:
        """Has PyTorch's functions that reset the peak note it first. Only for a job that asked for peaks."""
        if self.sees_resets or not hasattr(sys.modules.get("torch"), "cuda"):
            return
        self.sees_resets = True
        for name in ("cuda", "xpu", "accelerator"):
            for module in map(sys.modules.get, (f"torch.{name}", f"torch.{name}.memory")):
                if reset := getattr(module, "reset_peak_memory_stats", None):
                    vars(module)["reset_peak_memory_stats"] = self._noting_peaks(reset)

    def _noting_peaks(self, reset: Callable[..., None]) -> Callable[..., None]:
        @wraps(reset)
        def reset_peak_memory_stats(*args: Any, **kwargs: Any) -> None:
            with suppress(Exception):
                self.find()
                for allocator in self.allocators:
                    if isinstance(allocator, TorchAllocator):
                        allocator.bounds.hidden_peak_bytes = allocator.peak_bytes()
            reset(*args, **kwargs)

        return reset_peak_memory_stats

    def _notice_start(self, torch: Any, name: str) -> None:
        backend = getattr(torch, name, None)
        if backend is not None and backend.is_initialized() is True:
            self._unfound[name] = list(range(min(backend.device_count(), _MAX_DEVICES)))
            if name == "cuda" and getattr(getattr(torch, "version", None), "cuda", None):
                self._get_context_state = getattr(loaded_libcuda(), "cuDevicePrimaryCtxGetState", None)

    def _find_torch(self, torch: Any, name: str) -> None:
        ordinals = self._unfound[name]
        # The driver tells of a context in a tenth of the time that reading an unused device's counters takes.
        if name == "cuda" and self._get_context_state:
            errors = list(map(self._get_context_state, ordinals, repeat(self._flags), self._states))
            are_active = self._are_active[: len(ordinals)]
            if not any(errors) and not any(are_active):
                return
            ordinals = [each for place, each in enumerate(ordinals) if errors[place] or are_active[place]]
        self._unfound[name] = [each for each in self._unfound[name] if each not in ordinals]
        self.allocators += [TorchAllocator(getattr(torch, name), ordinal) for ordinal in ordinals]

    def _find_jax(self) -> Iterator[Allocator]:
        # Each public way to ask would start the back ends.
        if sys.modules["jax._src.xla_bridge"].backends_are_initialized() is not True:
            return
        self._has_jax = True
        for device in sys.modules["jax"].local_devices():
            if device.platform != "cpu":
                allocator = Allocator("jax", device.local_hardware_id, device.memory_stats, JaxBounds())
                uuid, libcuda = ctypes.create_string_buffer(16), loaded_libcuda()
                if libcuda and libcuda.cuDeviceGetUuid_v2(uuid, allocator.ordinal) == 0:
                    allocator.uuid = uuid.raw.hex()
                yield allocator


def loaded_libcuda() -> ctypes.CDLL | None:
    with suppress(OSError):
        library: ctypes.CDLL = calls.load_library("libcuda.so.1", os.RTLD_NOLOAD)
        return library
    return None
