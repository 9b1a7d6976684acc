"""The queries that are made at each tick.

They call the C functions of nvml.h directly, as going through the binding would triple the cost.
"""

import ctypes
from struct import Struct
from typing import NamedTuple

import pynvml

from ci_gpu.devices.nvidia.nvml.handle import Handle


class CFunction(NamedTuple):
    """An NVML C function whose last argument is an output pointer."""

    name: str
    layout: str  # the output's layout, as a `struct` format string
    arguments: tuple[int, ...] = ()
    version: int = 0  # the version to write to the struct's first member, or 0 if it is unversioned


# For each query, the functions that can answer it, newest first.
UTILIZATION = (CFunction("nvmlDeviceGetUtilizationRates", "I4x"),)
# Gives total, free and used bytes. Before driver 510, reserved memory counts as used, as it does in
# nvidia-smi.
MEMORY = (
    CFunction("nvmlDeviceGetMemoryInfo_v2", "8xQ8xQQ", version=2),
    CFunction("nvmlDeviceGetMemoryInfo", "QQQ"),
)
TEMPERATURE = (
    CFunction("nvmlDeviceGetTemperatureV", "8xi", version=1),
    CFunction("nvmlDeviceGetTemperature", "I", (pynvml.NVML_TEMPERATURE_GPU,)),
)
POWER = (CFunction("nvmlDeviceGetPowerUsage", "I"),)
ENERGY = (CFunction("nvmlDeviceGetTotalEnergyConsumption", "Q"),)
CLOCK = (CFunction("nvmlDeviceGetClockInfo", "I", (pynvml.NVML_CLOCK_SM,)),)
THROTTLING = (
    CFunction("nvmlDeviceGetCurrentClocksEventReasons", "Q"),
    CFunction("nvmlDeviceGetCurrentClocksThrottleReasons", "Q"),
)


class FastQuery:
    """One query on one device, through the newest function that the driver has.

    The arguments and the output buffer are prepared once, so that a tick pays only for the call itself.
    """

    def __init__(self, handle: Handle, functions: tuple[CFunction, ...]) -> None:
        self._handle = handle
        self._on_call = handle.session.host.on_call
        self._has_failed = False
        self._use(functions)

    def ask(self) -> tuple[int, ...]:
        """Makes the call and returns the answer's values.

        On failure, returns an empty tuple and sets `handle.error`.
        """
        handle = self._handle
        if self._has_failed and handle.is_refused(self._function):
            return ()
        self._on_call()
        error = self._symbol(*self._arguments)
        handle.error = error
        if not error:
            return self._unpack(self._answer)
        self._has_failed = True
        handle.fail(error, self._function)
        if handle.lacks_function and self._older:
            self._use(self._older)
            return self.ask()
        return ()

    def _use(self, functions: tuple[CFunction, ...]) -> None:
        """Prepares to call the first of the functions, and keeps the others to fall back on."""
        function = functions[0]
        self._function = function.name
        self._older = functions[1:]
        layout = Struct(function.layout)
        self._unpack = layout.unpack
        self._answer = ctypes.create_string_buffer(layout.size)
        if function.version:
            Struct("I").pack_into(self._answer, 0, layout.size | function.version << 24)
        self._symbol = self._handle.symbol(function.name)
        self._arguments = (*self._handle.pointer, *function.arguments, self._answer)
