"""A whole GPU's metrics beyond utilization and memory."""

from collections.abc import Sequence
from functools import partial

from ci_gpu.devices.nvidia.nvml import queries
from ci_gpu.devices.nvidia.nvml.handle import Handle
from ci_gpu.devices.nvidia.nvml.inventory import read_power_limits
from ci_gpu.devices.nvidia.nvml.pacer import Pacer
from ci_gpu.devices.nvidia.nvml.queries import FastQuery
from ci_gpu.devices.nvidia.nvml.sample_ring import SampleRing
from ci_gpu.devices.nvidia.throttling import has_power_cap, throttle_reasons
from ci_gpu.devices.source import MetricValues, Sensor
from ci_gpu.model.devices import Inventory

_LIMITS_EVERY_S = 10  # power limits are reread, as an operator can change them during a job
_SIMPLE = (  # the query, the metric that it gives, and what to divide its answer by
    (queries.TEMPERATURE, "temperature_c", None),
    (queries.POWER, "power_w", 1000),
    (queries.ENERGY, "energy_j", 1000),
    (queries.CLOCK, "clock_mhz", None),
)


def sensors(card: Handle, ring: SampleRing) -> Sequence[Sensor]:
    """Returns the sensors of a whole GPU, in the order in which they are to be read."""
    simple = [partial(_read, FastQuery(card, forms), name, divisor) for forms, name, divisor in _SIMPLE]
    return *simple, _ThrottleSensor(card).read, ring.read


def _read(query: FastQuery, name: str, divisor: int | None, metrics: MetricValues) -> None:
    answer = query.ask()
    if not answer:
        return
    value = answer[0]
    if value == 0 and name == "power_w":
        return  # a card that answers never draws 0 W
    metrics[name] = value / divisor if divisor else value


class _ThrottleSensor:
    """Reads why a GPU is throttled. It caches the clock and power limits, which are needed to decide that."""

    def __init__(self, card: Handle) -> None:
        self._card = card
        self._query = FastQuery(card, queries.THROTTLING)
        self._clock_mhz: int | None = None
        self._limits: Inventory = {}
        self._limits_pacer = Pacer(_LIMITS_EVERY_S, card.now_s)

    def read(self, metrics: MetricValues) -> None:
        """Adds the throttle reasons to `metrics`."""
        if metrics["clock_mhz"]:
            self._clock_mhz = metrics["clock_mhz"]
        answer = self._query.ask()
        if not answer:
            return
        bits = answer[0]
        if bits == 0:  # the usual case, which saves two calls
            metrics["throttle_reasons"] = ()
            return
        if has_power_cap(bits) and self._limits_pacer.take_turn():
            self._limits = read_power_limits(self._card)
        metrics["throttle_reasons"] = throttle_reasons(
            bits, metrics["utilization"], self._clock_mhz, self._limits
        )
