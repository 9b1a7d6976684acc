"""Matches the runtime's figures to chips. The runtime's ids are sparse, so only order and count are used."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ci_gpu.devices.common.quantities import plausible
from ci_gpu.devices.tpu.chips import TpuChip
from ci_gpu.model.metrics import Reading

Gauges = dict[int, float | None]  # by the runtime's device id


class RuntimeMetrics(NamedTuple):
    """What a runtime says of its devices."""

    duty_cycle_percent: Gauges
    used_bytes: Gauges
    total_bytes: Gauges


def merged(answers: Iterable[RuntimeMetrics]) -> RuntimeMetrics:
    """Merges several processes' answers. Values are not summed, as each answer may cover the whole host."""
    whole = RuntimeMetrics({}, {}, {})
    for answer in answers:
        for gauges, more in zip(whole, answer, strict=True):
            gauges |= {key: value for key, value in more.items() if gauges.get(key) is None}
    return whole


def readings_by_chip(answer: RuntimeMetrics, chips: Sequence[TpuChip]) -> dict[str, Reading]:
    """Returns each chip's reading by UUID, or {} if the answer's device count does not fit these chips."""
    if not chips:
        return {}
    model = chips[0].model
    duty_ids = sorted(answer.duty_cycle_percent)
    ids = sorted({*answer.used_bytes, *answer.total_bytes, *(() if model.has_one_duty_cycle else duty_ids)})
    if len(ids) != len(chips) * model.devices:
        return {}
    readings = {}
    for index, chip in enumerate(chips):
        own_ids = ids[index * model.devices : (index + 1) * model.devices]
        own_duty_ids = own_ids
        if model.has_one_duty_cycle:
            own_duty_ids = [duty_ids[index]] if len(duty_ids) == len(chips) else []
        duty_sum = _sum(answer.duty_cycle_percent, own_duty_ids, maximum=100)
        reading = Reading(
            chip.uuid,
            utilization=None if duty_sum is None else duty_sum / len(own_duty_ids),
            memory_used_bytes=_sum_bytes(answer.used_bytes, own_ids),
            memory_total_bytes=_sum_bytes(answer.total_bytes, own_ids),
        )
        readings[chip.uuid] = plausible(reading)
    return readings


def _sum(gauges: Gauges, ids: Sequence[int], maximum: float) -> float | None:
    """Adds up these devices' gauges. The sum is unknown if any is missing, negative or above `maximum`."""
    values = []
    for device_id in ids:
        value = gauges.get(device_id)
        if value is None or not 0 <= value <= maximum:
            return None
        values.append(value)
    return math.fsum(values) if values else None


def _sum_bytes(gauges: Gauges, ids: Sequence[int]) -> int | None:
    total = _sum(gauges, ids, maximum=1 << 62)
    return None if total is None else round(total)
