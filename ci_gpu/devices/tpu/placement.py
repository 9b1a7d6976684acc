"""Matches the runtime's figures to chips. Its ids are sparse, so only their order and count say anything."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ci_gpu.devices.common.quantities import plausible
from ci_gpu.devices.tpu.chips import Chip
from ci_gpu.model.metrics import Reading

Gauges = dict[int, float | None]  # by the runtime's device id


class Answer(NamedTuple):
    """What a runtime says of its devices."""

    duty_cycle_percent: Gauges
    used_bytes: Gauges
    total_bytes: Gauges


def merged(answers: Iterable[Answer]) -> Answer:
    """Each process may answer for the whole host, so figures are never added."""
    whole = Answer({}, {}, {})
    for answer in answers:
        for gauges, more in zip(whole, answer, strict=True):
            gauges |= {key: value for key, value in more.items() if gauges.get(key) is None}
    return whole


def place(answer: Answer, chips: Sequence[Chip]) -> dict[str, Reading]:
    """By UUID. Empty unless the answer has just as many devices as these chips."""
    if not chips:
        return {}
    model = chips[0].model
    duty_ids = sorted(answer.duty_cycle_percent)
    ids = sorted({*answer.used_bytes, *answer.total_bytes, *(() if model.has_one_duty_cycle else duty_ids)})
    if len(ids) != len(chips) * model.devices:
        return {}
    readings = {}
    for at, chip in enumerate(chips):
        own_ids = own_duty_ids = ids[at * model.devices : (at + 1) * model.devices]
        if model.has_one_duty_cycle:
            own_duty_ids = [duty_ids[at]] if len(duty_ids) == len(chips) else []
        duty = _sum(answer.duty_cycle_percent, own_duty_ids, most=100)
        sizes = (_sum(gauges, own_ids) for gauges in (answer.used_bytes, answer.total_bytes))
        used, total = (None if size is None else round(size) for size in sizes)
        readings[chip.uuid] = plausible(Reading(chip.uuid, duty and duty / len(own_duty_ids), used, total))
    return readings


def _sum(gauges: Gauges, ids: Sequence[int], most: float = 1 << 62) -> float | None:
    """Unknown if any part is."""
    values = [value for key in ids if (value := gauges.get(key)) is not None and 0 <= value <= most]
    return math.fsum(values) if ids and len(values) == len(ids) else None
