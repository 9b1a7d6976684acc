"""Computes the cost of device time."""

from collections.abc import Iterable

from ci_gpu.report.coverage import sum_if_all_known
from ci_gpu.report.types import DeviceReport
from ci_gpu.settings.prices import Prices


def cost_of(times_ns: Iterable[tuple[DeviceReport, int]], prices: Prices | None) -> float | None:
    """Returns the total cost of the (device, time) pairs, or None unless every device has a price."""
    if prices is None:
        return None
    costs = [
        prices.cost(device.name, time_ns, is_part=bool(device.parent_uuid)) for device, time_ns in times_ns
    ]
    return sum_if_all_known(costs)
