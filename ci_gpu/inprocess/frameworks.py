"""Finds the devices on which PyTorch or JAX allocates, without importing or initializing a framework."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, Callable, Iterator

from .allocators import Allocator, JaxAllocator, TorchAllocator
from .real import calls
from .torch_hooks import TorchHooks, real_function

# These libraries cache freed memory, so growth in the driver's figure for the process is no sign of a leak.
CACHING_MODULES = ("torch", "jax", "tensorflow", "cupy", "rmm", "paddle", "onnxruntime")
_NO_CACHING_VARIABLES = ("PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING")
_MAX_DEVICES = 64
_Uuid = ctypes.c_char * 16


class TorchBackend:
    """Finds the devices that the job uses through one of PyTorch's back ends, `torch.cuda` or `torch.xpu`."""

    def __init__(self, name: str, module: ModuleType, hooks: TorchHooks) -> None:
        self._name = name
        self._module = module
        self._hooks = hooks
        self._is_initialized: Callable[[], bool] | None = None
        # The devices that the job has not used yet. None until the back end has started.
        self._unused_ordinals: list[int] | None = None
        # Asks NVIDIA's driver about a device, a hundred times as fast as reading an unused device's counters.
        self._has_context: Callable[[int], bool] | None = None
        self.is_counting = True  # False if the back end has started with an allocator that keeps no counters

    def new_allocators(self) -> list[TorchAllocator]:
        """Returns the allocators of the devices that have come into use since the last call."""
        if self._unused_ordinals is None:
            self._list_devices_if_started()
        if not self._unused_ordinals:
            return []
        ordinals = self._unused_ordinals
        if self._has_context:
            try:  # noqa: SIM105, as `suppress` would slow each test
                ordinals = list(filter(self._has_context, ordinals))
            except RuntimeError:  # The driver cannot answer, so read all devices.
                pass
        if not ordinals:
            return []
        self._unused_ordinals = [ordinal for ordinal in self._unused_ordinals if ordinal not in ordinals]
        return [self._allocator(ordinal) for ordinal in ordinals]

    def _list_devices_if_started(self) -> None:
        """Lists the back end's devices once the job has started it."""
        if not self._has_started():
            return
        self._hooks.wrap_public(self._name, self._module)
        count_devices = self._function(f"_{self._name}_getDeviceCount", "device_count")
        if count_devices is None or self._name not in self._hooks.originals:
            self.is_counting = False
            return
        self._unused_ordinals = list(range(min(count_devices(), _MAX_DEVICES)))
        self.is_counting = self._has_caching_allocator()
        is_nvidia = self._name == "cuda" and getattr(sys.modules.get("torch.version"), "cuda", None)
        if is_nvidia:
            self._has_context = self._function("_cuda_hasPrimaryContext")

    def _has_started(self) -> bool:
        if self._is_initialized is None:
            self._is_initialized = real_function(self._module, "is_initialized")
        return self._is_initialized is not None and self._is_initialized() is True

    def _has_caching_allocator(self) -> bool:
        if any(os.environ.get(name, "0") != "0" for name in _NO_CACHING_VARIABLES):
            return False
        allocator_name = self._function(f"_{self._name}_getAllocatorBackend")
        return allocator_name is None or allocator_name() != "pluggable"

    def _allocator(self, ordinal: int) -> TorchAllocator:
        functions = self._hooks.originals[self._name]
        read = partial(functions.read, ordinal)
        allocator = TorchAllocator(
            ordinal, read, partial(functions.reset_peaks, ordinal), functions.empty_cache
        )
        allocator.read_segments = self._function("memory_snapshot")
        # Prefer the private function: the public function calls others, which a test may have mocked.
        get_properties = self._function("_get_device_properties", "get_device_properties")
        if get_properties is not None:
            with suppress(Exception):  # older releases have no UUID, or no address
                properties = get_properties(ordinal)
                allocator.uuid = str(properties.uuid)
                address = (properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id)
                allocator.pci_address = "{:04x}:{:02x}:{:02x}.0".format(*address)
        return allocator

    def _function(self, *names: str) -> Callable[..., Any] | None:
        """Returns the first of the named functions that exists in `torch._C` or in the back end's module."""
        namespaces = (sys.modules.get("torch._C"), self._module)
        functions = (real_function(namespace, name) for name in names for namespace in namespaces)
        return next(filter(None, functions), None)


class Frameworks:
    """Finds the allocators of the frameworks that the process loads.

    It installs itself as an import hook, so that it can wrap PyTorch's counter functions as soon as they
    exist.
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
        """Wraps PyTorch's functions while PyTorch is being imported. It never finds a module itself."""
        if name.startswith("torch.") and self._backends is None:
            with suppress(Exception):
                self._wrap_torch()

    def stop_watching_imports(self) -> None:
        """Removes the import hook."""
        with suppress(ValueError):
            sys.meta_path.remove(self)

    @property
    def counts_torch(self) -> bool:
        """Whether PyTorch is loaded, and all of its GPU allocations show in its counters."""
        return self._is_gpu_build and all(backend.is_counting for backend in self._backends or ())

    def new_allocators(self) -> list[Allocator]:
        """Returns the allocators that have come into use since the last call."""
        if self._backends is None:
            self._attach_to_torch()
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

    def _attach_to_torch(self) -> None:
        torch = sys.modules.get("torch")
        if not isinstance(torch, ModuleType) or "cuda" not in vars(torch):
            return
        self._wrap_torch()
        self._is_gpu_build = bool(self._hooks.originals.keys() & {"cuda", "xpu"})
        names = [name for name in ("cuda", "xpu") if name in vars(torch)]
        if "cuda" in self._hooks.originals:
            names = ["cuda"]  # A build has one back end, and asking the other would slow each test.
        self._backends = [TorchBackend(name, vars(torch)[name], self._hooks) for name in names]
        self.stop_watching_imports()

    def _find_jax(self) -> Iterator[Allocator]:
        # Use a private module, since every public way to ask would start JAX's back ends.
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
