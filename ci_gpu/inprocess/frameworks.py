"""Finds the devices on which PyTorch or JAX allocates. Nothing here imports a framework, or starts one."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from functools import partial
from itertools import repeat
from types import ModuleType
from typing import Any, Callable, Iterator

from .allocators import Allocator, JaxAllocator, TorchAllocator
from .real import calls
from .torch_hooks import TorchHooks, real_function

# These keep memory that was freed, so the driver's figure for their process says nothing of a leak.
CACHING_MODULES = ("torch", "jax", "tensorflow", "cupy", "rmm", "paddle", "onnxruntime")
_NO_CACHING_VARIABLES = ("PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING")
_MAX_DEVICES = 64
_Uuid = ctypes.c_char * 16


class TorchBackend:
    """Finds the devices that the job uses through one of PyTorch's back ends, `torch.cuda` or `torch.xpu`."""

    def __init__(self, name: str, module: Any, hooks: TorchHooks) -> None:
        self._name = name
        self._module = module
        self._hooks = hooks
        self._is_initialized: Callable[[], bool] | None = None
        self._unfound: list[int] | None = None  # None until the back end has started
        self._get_context_state: Any = None
        self._flags = ctypes.byref(ctypes.c_uint())
        self._are_active = (ctypes.c_int * _MAX_DEVICES)()
        self._states = [ctypes.byref(self._are_active, 4 * place) for place in range(_MAX_DEVICES)]
        self.is_counting = True  # False: it has started with an allocator that keeps no counters

    def new_allocators(self) -> list[TorchAllocator]:
        """Returns the allocators of the devices that have come into use since the last call."""
        if self._unfound is None:
            self._notice_start()
        if not self._unfound:
            return []
        ordinals = self._with_a_context(self._unfound)
        self._unfound = [ordinal for ordinal in self._unfound if ordinal not in ordinals]
        return [self._allocator(ordinal) for ordinal in ordinals]

    def _notice_start(self) -> None:
        """Lists the back end's devices once the job has started it."""
        if not self._has_started():
            return
        self._hooks.wrap_public(self._name, self._module)
        count_devices = self._function(f"_{self._name}_getDeviceCount", "device_count")
        if count_devices is None or self._name not in self._hooks.originals:
            self.is_counting = False
            return
        self._unfound = list(range(min(count_devices(), _MAX_DEVICES)))
        self.is_counting = self._has_caching_allocator()
        is_nvidia = self._name == "cuda" and getattr(sys.modules.get("torch.version"), "cuda", None)
        if is_nvidia:
            self._get_context_state = getattr(loaded_libcuda(), "cuDevicePrimaryCtxGetState", None)

    def _has_started(self) -> bool:
        if self._is_initialized is None:
            self._is_initialized = real_function(self._module, "is_initialized")
        return self._is_initialized is not None and self._is_initialized() is True

    def _has_caching_allocator(self) -> bool:
        if any(os.environ.get(name, "0") != "0" for name in _NO_CACHING_VARIABLES):
            return False
        allocator_name = self._function(f"_{self._name}_getAllocatorBackend")
        return allocator_name is None or allocator_name() != "pluggable"

    def _with_a_context(self, ordinals: list[int]) -> list[int]:
        """The devices on which the process may have a context.

        Asking the driver takes a tenth of the time of reading an unused device's counters.
        """
        if self._get_context_state is None:
            return ordinals
        errors = list(map(self._get_context_state, ordinals, repeat(self._flags), self._states))
        return [ordinal for place, ordinal in enumerate(ordinals) if errors[place] or self._are_active[place]]

    def _allocator(self, ordinal: int) -> TorchAllocator:
        functions = self._hooks.originals[self._name]
        read = partial(functions.read, ordinal)
        allocator = TorchAllocator(
            ordinal, read, partial(functions.reset_peaks, ordinal), functions.empty_cache
        )
        allocator.read_segments = self._function("memory_snapshot")
        # The public one calls others, which a test may have mocked.
        get_properties = self._function("_get_device_properties", "get_device_properties")
        if get_properties is not None:
            with suppress(Exception):  # older releases have no UUID, or no address
                properties = get_properties(ordinal)
                allocator.uuid = str(properties.uuid)
                place = (properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id)
                allocator.pci_address = "{:04x}:{:02x}:{:02x}.0".format(*place)
        return allocator

    def _function(self, *names: str) -> Callable[..., Any] | None:
        """The first of these that `torch._C` or the back end has."""
        holders = (sys.modules.get("torch._C"), self._module)
        functions = (real_function(holder, name) for name in names for holder in holders)
        return next(filter(None, functions), None)


class Frameworks:
    """Finds the allocators of the frameworks that the process loads.

    It wraps PyTorch's counters from the moment that they exist.
    """

    def __init__(self, hooks: TorchHooks) -> None:
        self._hooks = hooks
        self._backends: list[TorchBackend] | None = None  # None until PyTorch has been imported
        self._has_jax = False
        self._is_gpu_build = False
        self._wrap_torch()
        if not hooks.originals:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: object) -> None:
        """Notices that PyTorch is being imported. As an importer it finds nothing."""
        if name.startswith("torch.") and self._backends is None:
            with suppress(Exception):
                self._wrap_torch()

    def stop_watching_imports(self) -> None:
        """Leaves the import system as it was."""
        with suppress(ValueError):
            sys.meta_path.remove(self)

    @property
    def counts_torch(self) -> bool:
        """Whether PyTorch is loaded, and whatever it allocates on a GPU shows in its counters."""
        return self._is_gpu_build and all(backend.is_counting for backend in self._backends or ())

    def new_allocators(self) -> list[Allocator]:
        """Returns the allocators that have come into use since the last call."""
        if self._backends is None:
            self._notice_torch()
        allocators: list[Allocator] = []
        for backend in self._backends or ():
            try:
                allocators += backend.new_allocators()
            except Exception:
                backend.is_counting = False
        if not self._has_jax and "jax" in sys.modules:
            with suppress(Exception):
                allocators += self._find_jax()
        return allocators

    def _wrap_torch(self) -> None:
        native = sys.modules.get("torch._C")
        if isinstance(native, ModuleType):
            self._hooks.wrap_native(native)
        graphs = sys.modules.get("torch.cuda.graphs")
        if isinstance(graphs, ModuleType):
            self._hooks.wrap_graphs(vars(graphs).get("CUDAGraph"))

    def _notice_torch(self) -> None:
        torch = sys.modules.get("torch")
        if not isinstance(torch, ModuleType) or "cuda" not in vars(torch):
            return
        self._wrap_torch()
        self._is_gpu_build = bool(self._hooks.originals.keys() & {"cuda", "xpu"})
        names = [name for name in ("cuda", "xpu") if name in vars(torch)]
        self._backends = [TorchBackend(name, vars(torch)[name], self._hooks) for name in names]
        self.stop_watching_imports()

    def _find_jax(self) -> Iterator[Allocator]:
        # Each public way to ask would start the back ends.
        bridge = sys.modules["jax._src.xla_bridge"]
        is_started = real_function(bridge, "backends_are_initialized")
        local_devices = real_function(sys.modules["jax"], "local_devices")
        if is_started is None or local_devices is None:
            return
        if is_started() is not True:
            return
        self._has_jax = True
        for device in local_devices():
            if device.platform != "cpu":
                allocator = JaxAllocator(device.local_hardware_id, device.memory_stats)
                uuid = _Uuid()
                libcuda = loaded_libcuda()
                if libcuda and libcuda.cuDeviceGetUuid_v2(uuid, allocator.ordinal) == 0:
                    allocator.uuid = uuid.raw.hex()
                yield allocator


def loaded_libcuda() -> ctypes.CDLL | None:
    """NVIDIA's driver library, if the process has loaded it."""
    with suppress(OSError):
        library: ctypes.CDLL = calls.load_library("libcuda.so.1", os.RTLD_NOLOAD)
        return library
    return None
