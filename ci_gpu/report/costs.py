"""What devices' time costs."""

from collections.abc import Iterable

from ci_gpu.report.types import DeviceReport
from ci_gpu.settings.prices import Prices


def cost_of(times_ns: Iterable[tuple[DeviceReport, int]], prices: Prices | None) -> float | None:
    """Unknown unless every device has a price."""
    costs = [prices and prices.cost(d.name, time_ns, is_part=bool(d.parent_uuid)) for d, time_ns in times_ns]
    return None if not costs or None in costs else sum(filter(None, costs))
