"""What each kind of call into NVML costs. The library is called directly, as the binding may be absent."""

import ctypes
import statistics
import time
from collections.abc import Iterator
from ctypes import byref, c_uint, c_ulonglong, c_void_p, create_string_buffer

_REPEATS = 20
_EMPTY_RING = 6
_MEMORY_V2 = 40 | 2 << 24
_RECOVERY_ACTION_FIELD = 230


def _out(first_word: int = 0) -> ctypes.Array[c_uint]:
    """Room for any answer. Some structs begin with a version or an id."""
    return (c_uint * 4096)(first_word)


_CALLS = {
    "utilization": ("nvmlDeviceGetUtilizationRates", lambda: (_out(),)),
    "memory": ("nvmlDeviceGetMemoryInfo_v2", lambda: (_out(_MEMORY_V2),)),
    "temperature": ("nvmlDeviceGetTemperature", lambda: (0, _out())),
    "power": ("nvmlDeviceGetPowerUsage", lambda: (_out(),)),
    "energy": ("nvmlDeviceGetTotalEnergyConsumption", lambda: (_out(),)),
    "clock": ("nvmlDeviceGetClockInfo", lambda: (1, _out())),
    "throttling": ("nvmlDeviceGetCurrentClocksThrottleReasons", lambda: (_out(),)),
    "ECC count": ("nvmlDeviceGetTotalEccErrors", lambda: (1, 0, _out())),
    "row remaps": ("nvmlDeviceGetRemappedRows", lambda: (_out(), _out(), _out(), _out())),
    "recovery action": ("nvmlDeviceGetFieldValues", lambda: (1, _out(_RECOVERY_ACTION_FIELD))),
    "utilization ring": ("nvmlDeviceGetSamples", lambda: (1, c_ulonglong(0), _out(), _out(256), _out())),
    "compute processes": ("nvmlDeviceGetComputeRunningProcesses_v3", lambda: (_out(256), _out())),
    "graphics processes": ("nvmlDeviceGetGraphicsRunningProcesses_v3", lambda: (_out(256), _out())),
    "MPS clients": ("nvmlDeviceGetMPSComputeRunningProcesses_v3", lambda: (_out(256), _out())),
}


def call_costs(uuid: str) -> Iterator[tuple[str, str, str]]:
    """Each kind, with its median and its longest time. Raises OSError."""
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    handle = c_void_p()
    if nvml.nvmlInitWithFlags(0) or nvml.nvmlDeviceGetHandleByUUID(
        create_string_buffer(uuid.encode()), byref(handle)
    ):
        raise OSError(f"NVML cannot open {uuid}")
    for kind, (name, make_arguments) in _CALLS.items():
        durations_ms = []
        error = 0 if hasattr(nvml, name) else 13
        while error in (0, _EMPTY_RING) and len(durations_ms) < _REPEATS:
            arguments = make_arguments()
            start_s = time.perf_counter()
            error = nvml[name](handle, *arguments)
            durations_ms.append((time.perf_counter() - start_s) * 1000)
            time.sleep(0.005)
        if error in (0, _EMPTY_RING):
            yield kind, f"{statistics.median(durations_ms):.3f} ms", f"{max(durations_ms):.3f} ms"
        else:
            yield kind, f"error {error}", ""
    nvml.nvmlShutdown()
