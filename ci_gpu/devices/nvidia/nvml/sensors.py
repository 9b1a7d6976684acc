"""A whole GPU's metrics beyond utilization and memory."""

from collections.abc import Sequence
from functools import partial

from ci_gpu.devices.nvidia.nvml import queries
from ci_gpu.devices.nvidia.nvml.handle import Every, Handle
from ci_gpu.devices.nvidia.nvml.inventory import read_power_limits
from ci_gpu.devices.nvidia.nvml.queries import Query
from ci_gpu.devices.nvidia.nvml.sample_ring import SampleRing
from ci_gpu.devices.nvidia.throttling import has_power_cap, throttle_reasons
from ci_gpu.devices.source import MetricValues, Sensor
from ci_gpu.model.devices import Inventory

_LIMITS_EVERY_S = 10  # an operator can change them during a job
_SIMPLE = (  # the metric, and what to divide by
    (queries.TEMPERATURE, "temperature_c", None),
    (queries.POWER, "power_w", 1000),
    (queries.ENERGY, "energy_j", 1000),
    (queries.CLOCK, "clock_mhz", None),
)


def sensors(card: Handle, ring: SampleRing) -> Sequence[Sensor]:
    simple = [partial(_read, Query(card, forms), name, divisor) for forms, name, divisor in _SIMPLE]
    return *simple, _Throttling(card).read, ring.read


def _read(query: Query, name: str, divisor: int | None, metrics: MetricValues) -> None:
    if (answer := query.ask()) and (answer[0] or name != "power_w"):  # a card that answers never draws 0 W
        metrics[name] = answer[0] / divisor if divisor else answer[0]


class _Throttling:
    """The reasons mean a slow-down only in the light of the clock and the power limits."""

    def __init__(self, card: Handle) -> None:
        self._card, self._query = card, Query(card, queries.THROTTLING)
        self._clock_mhz: int | None = None
        self._limits: Inventory = {}
        self._limits_turn = Every(_LIMITS_EVERY_S, card.now_s)

    def read(self, metrics: MetricValues) -> None:
        self._clock_mhz = metrics["clock_mhz"] or self._clock_mhz
        for bits in self._query.ask():
            if has_power_cap(bits) and self._limits_turn.is_due():
                self._limits = read_power_limits(self._card)
            metrics["throttle_reasons"] = throttle_reasons(
                bits, metrics["utilization"], self._clock_mhz, self._limits
            )
