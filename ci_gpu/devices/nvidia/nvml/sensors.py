"""A whole GPU's metrics beyond utilization and memory."""

from collections.abc import Sequence
from functools import partial

from ci_gpu.devices.nvidia.nvml import queries
from ci_gpu.devices.nvidia.nvml.gpm import Gpm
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


class CardSensors:
    """The sensors of a whole GPU. `steps` has one function for each, in the order in which they are read."""

    def __init__(self, card: Handle, ring: SampleRing, gpm: Gpm) -> None:
        self._card = card
        self._on_call = card.session.host.on_call
        self._ring = ring
        self._gpm = gpm
        self._simple = [(FastQuery(card, forms), name, divisor) for forms, name, divisor in _SIMPLE]
        self._throttling = FastQuery(card, queries.THROTTLING)
        # The clock and the power limits are kept, since they decide whether a cap slows the GPU down.
        self._clock_mhz: int | None = None
        self._limits: Inventory = {}
        self._limits_pacer = Pacer(_LIMITS_EVERY_S, card.now_s)
        simple_steps = [partial(self._read_simple, [sensor]) for sensor in self._simple]
        self.steps: Sequence[Sensor] = (*simple_steps, self._read_throttling, ring.read, gpm.read_sensor)

    def read_all(self, metrics: MetricValues) -> None:
        """Takes all the steps, in half of the Python calls."""
        self._read_simple(self._simple, metrics)
        self._read_throttling(metrics)
        self._ring.read(metrics)
        if not self._gpm.is_unsupported:
            self._gpm.read_sensor(metrics)

    def _read_simple(self, sensors: list[tuple[FastQuery, str, int | None]], metrics: MetricValues) -> None:
        for query, name, divisor in sensors:
            if query.has_failed:
                answer = query.ask()
            else:  # `ask` in place, which saves a call for each sensor
                self._on_call()
                error = query.symbol(*query.arguments)
                answer = query.recover(error) if error else query.unpack(query.answer)
            if not answer:
                continue
            value = answer[0]
            if value == 0 and name == "power_w":
                continue  # a card that answers never draws 0 W
            metrics[name] = value / divisor if divisor else value

    def _read_throttling(self, metrics: MetricValues) -> None:
        if metrics["clock_mhz"]:
            self._clock_mhz = metrics["clock_mhz"]
        answer = self._throttling.ask()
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
