"""What is asked at each tick, by the C functions of nvml.h. The binding's wrappers would triple the cost."""

import ctypes
from struct import Struct
from typing import Any, NamedTuple

import pynvml

from ci_gpu.devices.nvidia.nvml.handle import Handle


class Form(NamedTuple):
    """One C function, whose last argument points to its answer."""

    function: str
    layout: str  # of the answer, as for `struct`
    arguments: tuple[int, ...] = ()
    version: int = 0  # of a versioned struct, whose first member says so


# The newest form of each comes first.
UTILIZATION = (Form("nvmlDeviceGetUtilizationRates", "I4x"),)
MEMORY = (  # total, free, used; before driver 510 the reservation counts as used, in nvidia-smi too
    Form("nvmlDeviceGetMemoryInfo_v2", "8xQ8xQQ", version=2),
    Form("nvmlDeviceGetMemoryInfo", "QQQ"),
)
TEMPERATURE = (
    Form("nvmlDeviceGetTemperatureV", "8xi", version=1),
    Form("nvmlDeviceGetTemperature", "I", (pynvml.NVML_TEMPERATURE_GPU,)),
)
POWER = (Form("nvmlDeviceGetPowerUsage", "I"),)
ENERGY = (Form("nvmlDeviceGetTotalEnergyConsumption", "Q"),)
CLOCK = (Form("nvmlDeviceGetClockInfo", "I", (pynvml.NVML_CLOCK_SM,)),)
THROTTLING = (
    Form("nvmlDeviceGetCurrentClocksEventReasons", "Q"),
    Form("nvmlDeviceGetCurrentClocksThrottleReasons", "Q"),
)


class Query:
    """One question to one device, in the newest form that the driver has."""

    def __init__(self, handle: Handle, forms: tuple[Form, ...]) -> None:
        self._handle = handle
        self._on_call = handle.session.host.on_call
        self._has_failed = False
        self._use(forms)

    def ask(self) -> tuple[Any, ...]:
        """The answer's values, or none with the handle's `error` set."""
        handle = self._handle
        if self._has_failed and handle.is_refused(self._function):
            return ()
        self._on_call()
        handle.error = error = self._symbol(*self._arguments)
        if not error:
            return self._unpack(self._answer)
        self._has_failed = True
        handle.fail(error, self._function)
        if not (handle.lacks_function and self._older):
            return ()
        self._use(self._older)
        return self.ask()

    def _use(self, forms: tuple[Form, ...]) -> None:
        (self._function, layout, arguments, version) = forms[0]
        self._older = forms[1:]
        size = Struct(layout).size
        self._unpack, self._answer = Struct(layout).unpack, ctypes.create_string_buffer(size)
        if version:
            Struct("I").pack_into(self._answer, 0, size | version << 24)
        self._symbol = self._handle.symbol(self._function)
        self._arguments = (*self._handle.pointer, *arguments, self._answer)
