"""The processes that hold a device's memory. Each list locks every GPU of the host."""

import ctypes

import pynvml

from ci_gpu.devices.nvidia.driver_versions import garbles_process_lists
from ci_gpu.devices.nvidia.mps import has_daemon
from ci_gpu.devices.nvidia.nvml.handle import Handle
from ci_gpu.devices.source import Deferred
from ci_gpu.model.devices import Process
from ci_gpu.model.units import MIB

_KINDS = ("Compute", "MPSCompute", "Graphics")
_UNAVAILABLE_BYTES = (1 << 64) - 1
_UNLISTED_BYTES = 32 * MIB  # what the driver keeps for the device, and for each process
_Sizes = dict[int, int | None]  # bytes by pid


class ProcessLists:
    """MPS clients and graphics processes are asked for only where there is a sign of them."""

    def __init__(self, handle: Handle, driver_version: str | None) -> None:
        self._handle = handle
        self._is_garbled = garbles_process_lists(driver_version)
        self._room = 64
        self._version = "_v3"
        self._used_bytes: int | None = None
        self._lists: list[_Sizes] = []  # read at that use, before the budget ran out

    def read(self, used_bytes: int | None) -> list[Process] | None:
        if used_bytes != self._used_bytes:
            self._used_bytes = used_bytes
            self._lists = []
        while len(self._lists) < len(_KINDS) and not self._are_enough():
            sizes = self._list(_KINDS[len(self._lists)])
            if (sizes is None and not self._lists) or (self._is_garbled and len(sizes or ()) > 1):
                self._lists = []
                return None
            self._lists.append(sizes or {})
        sizes = self._merged()
        self._lists = []
        return [Process(pid, size_bytes) for pid, size_bytes in sizes.items()]

    def _merged(self) -> _Sizes:
        """A process on two lists has its whole memory on each."""
        return {pid: size for sizes in reversed(self._lists) for pid, size in sizes.items()}

    def _are_enough(self) -> bool:
        host = self._handle.session.host
        sizes = self._merged()
        if not self._lists or host.lock_budget.is_lifted:
            return False
        if len(self._lists) == 1 and sizes and has_daemon(host.environ):
            return False
        if self._used_bytes is None or None in sizes.values():
            return True
        return self._used_bytes - sum(filter(None, sizes.values())) <= _UNLISTED_BYTES * (1 + len(sizes))

    def _list(self, kind: str) -> _Sizes | None:
        handle = self._handle
        budget = self._handle.session.host.lock_budget
        function = f"nvmlDeviceGet{kind}RunningProcesses{self._version}"
        if handle.is_refused(function):
            return None
        if not budget.allows("processes"):
            raise Deferred
        # Twice the room that is announced, for the drivers whose struct is larger.
        count = ctypes.c_uint(self._room)
        entries = (pynvml.c_nvmlProcessInfo_t * (2 * self._room))()
        budget.spend("processes", 1, handle.call, function, ctypes.byref(count), entries)
        if handle.lacks_function and self._version == "_v3" and not self._lists:  # before driver 510
            self._version = "_v2"
            return self._list(kind)
        if handle.error == pynvml.NVML_ERROR_INSUFFICIENT_SIZE and count.value > self._room:
            self._room = 2 * count.value
            return self._list(kind)
        if handle.error:
            return None
        # In a PID namespace many drivers say 0.
        return {
            entry.pid: None if entry.usedGpuMemory in (0, _UNAVAILABLE_BYTES) else entry.usedGpuMemory
            for entry in entries[: count.value]
            if entry.pid
        }
