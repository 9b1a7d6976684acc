"""Lists the processes that hold a device's memory. Reading a list locks every GPU on the host."""

import ctypes

import pynvml

from ci_gpu.devices.common.quantities import sum_if_all_known
from ci_gpu.devices.nvidia.driver_versions import garbles_process_lists
from ci_gpu.devices.nvidia.mps import has_daemon
from ci_gpu.devices.nvidia.nvml.handle import Handle
from ci_gpu.devices.source import Deferred
from ci_gpu.model.devices import Process
from ci_gpu.model.units import MIB

_KINDS = ("Compute", "MPSCompute", "Graphics")
_UNAVAILABLE_BYTES = (1 << 64) - 1
_UNLISTED_BYTES = 32 * MIB  # memory that no list accounts for: this much per device, and per process
_Sizes = dict[int, int | None]  # bytes by pid


class NvmlProcessLists:
    """Reads a device's processes from the driver's three lists: compute, MPS and graphics.

    The MPS and graphics lists are read only if there is a sign that they are not empty.
    """

    def __init__(self, handle: Handle, driver_version: str | None) -> None:
        self._handle = handle
        self._is_garbled = garbles_process_lists(driver_version)
        self._capacity = 64  # the list capacity, in entries
        self._version = "_v3"
        self._used_bytes: int | None = None
        # The lists read so far, in the order of _KINDS. They are valid while the used memory equals
        # `_used_bytes`.
        self._lists: list[_Sizes] = []

    def read(self, used_bytes: int | None) -> list[Process] | None:
        """Lists the processes, or returns None if they are unknown.

        Raises Deferred if the lock budget runs out. The next call resumes with the remaining lists, unless
        the used memory has changed.
        """
        if used_bytes != self._used_bytes:
            self._used_bytes = used_bytes
            self._lists = []
        processes = None
        if self._read_lists():
            processes = [Process(pid, size_bytes) for pid, size_bytes in self._merged().items()]
        self._lists = []
        return processes

    def _read_lists(self) -> bool:
        """Reads as many lists as are needed, and returns whether they can be trusted."""
        for kind in _KINDS[len(self._lists) :]:
            if self._are_enough():
                break
            sizes = self._list(kind)
            if sizes is None:
                if kind == "Compute":
                    return False
                sizes = {}  # many drivers lack the later lists
            if self._is_garbled and len(sizes) > 1:
                return False
            self._lists.append(sizes)
        return True

    def _merged(self) -> _Sizes:
        """Merges the lists. Sizes are not summed, as each list gives a process's total memory."""
        return {pid: size for sizes in reversed(self._lists) for pid, size in sizes.items()}

    def _are_enough(self) -> bool:
        """Whether the lists read so far seem to account for the memory in use."""
        host = self._handle.session.host
        if not self._lists or host.lock_budget.is_lifted:
            return False
        sizes = self._merged()
        may_hide_mps_clients = len(self._lists) == 1 and bool(sizes)  # the MPS server may be listed
        if may_hide_mps_clients and has_daemon(host.environ):
            return False
        listed_bytes = sum_if_all_known(sizes.values())
        if self._used_bytes is None or listed_bytes is None:
            return True
        return self._used_bytes - listed_bytes <= _UNLISTED_BYTES * (1 + len(sizes))

    def _list(self, kind: str) -> _Sizes | None:
        """Reads one of the lists, or returns None if the driver does not give it."""
        handle = self._handle
        budget = self._handle.session.host.lock_budget
        function = f"nvmlDeviceGet{kind}RunningProcesses{self._version}"
        if handle.is_refused(function):
            return None
        if not budget.allows("processes"):
            raise Deferred
        # Allocate twice the declared capacity, because some drivers write a larger struct.
        count = ctypes.c_uint(self._capacity)
        entries = (pynvml.c_nvmlProcessInfo_t * (2 * self._capacity))()
        budget.spend("processes", 1, handle.call, function, ctypes.byref(count), entries)
        if handle.lacks_function and function == "nvmlDeviceGetComputeRunningProcesses_v3":
            self._version = "_v2"  # drivers before 510 lack _v3
            return self._list(kind)
        if handle.error == pynvml.NVML_ERROR_INSUFFICIENT_SIZE and count.value > self._capacity:
            self._capacity = 2 * count.value
            return self._list(kind)
        if handle.error:
            return None
        # In a PID namespace, many drivers give 0 for a pid or a size that they do not know.
        return {
            entry.pid: None if entry.usedGpuMemory in (0, _UNAVAILABLE_BYTES) else entry.usedGpuMemory
            for entry in entries[: count.value]
            if entry.pid
        }
