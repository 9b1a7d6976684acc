"""The queries that are made at each tick.

They call the C functions of nvml.h directly, as going through the binding would triple the cost.
"""

import ctypes
from collections.abc import Callable
from struct import Struct
from typing import NamedTuple

import pynvml

from ci_gpu.devices.nvidia.nvml.handle import Handle


class CFunction(NamedTuple):
    """An NVML C function that writes its answer through a pointer."""

    name: str
    layout: str  # the output's layout, as a `struct` format string
    arguments: tuple[int, ...] = ()
    version: int = 0  # the version to write to the struct's first member, or 0 if it is unversioned
    takes_size: bool = False  # whether the output's size follows the pointer, as for text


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
GPU_INSTANCE = (CFunction("nvmlDeviceGetGpuInstanceId", "I"),)
UUID = (CFunction("nvmlDeviceGetUUID", "B95x", takes_size=True),)  # the text is in `FastQuery.answer`


class _Output(NamedTuple):
    """The buffer into which a C function writes its answer."""

    buffer: bytearray
    pointer: object
    unpack: Callable[[bytearray], tuple[int, ...]]


def _new_output(function: CFunction) -> _Output:
    layout = Struct(function.layout)
    buffer = bytearray(layout.size)
    if function.version:
        Struct("I").pack_into(buffer, 0, layout.size | function.version << 24)
    pointer = ctypes.byref(ctypes.c_char.from_buffer(buffer))
    return _Output(buffer, pointer, layout.unpack)


class FastQuery:
    """One query on one device, through the newest function that the driver has.

    The arguments and the output buffer are prepared once, so that a tick pays only for the call itself.
    All devices share one buffer for each function, which saves fetching many into the CPU's cache.
    """

    __slots__ = (
        "_function",
        "_handle",
        "_older",
        "_on_call",
        "answer",
        "arguments",
        "has_failed",
        "symbol",
        "unpack",
    )

    def __init__(self, handle: Handle, functions: tuple[CFunction, ...]) -> None:
        self.has_failed = False  # whether any call has failed, so that the next may have to be skipped
        self._handle = handle
        self._on_call = handle.session.host.on_call
        self._use(functions)

    def ask(self) -> tuple[int, ...]:
        """Makes the call and returns the answer's values.

        On failure, returns an empty tuple and sets `handle.error`.
        """
        handle = self._handle
        if self.has_failed and handle.is_refused(self._function):
            return ()
        self._on_call()
        error = self.symbol(*self.arguments)
        if error:
            return self.recover(error)
        handle.error = error
        return self.unpack(self.answer)

    def recover(self, error: int) -> tuple[int, ...]:
        """Notes that the call has failed, and returns the answer of an older function if there is one."""
        self.has_failed = True
        self._handle.fail(error, self._function)
        if self._handle.lacks_function and self._older:
            self._use(self._older)
            return self.ask()
        return ()

    def _use(self, functions: tuple[CFunction, ...]) -> None:
        """Prepares to call the first of the functions, and keeps the others to fall back on."""
        function = functions[0]
        self._function = function.name
        self._older = functions[1:]
        outputs = self._handle.session.outputs
        if function not in outputs:
            outputs[function] = _new_output(function)
        output: _Output = outputs[function]
        self.answer = output.buffer
        self.unpack = output.unpack
        self.symbol = self._handle.symbol(function.name)
        self.arguments = (*self._handle.pointer, *function.arguments, output.pointer)
        if function.takes_size:
            self.arguments += (len(output.buffer),)
