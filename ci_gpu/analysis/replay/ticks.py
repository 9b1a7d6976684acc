"""Works out, once for each sample of the devices, the figures that several trackers need."""

from collections.abc import Iterable, Sequence
from itertools import islice
from operator import attrgetter

from ci_gpu.model.meters import load_of
from ci_gpu.model.records import Record, Sample

_read_end_ns = attrgetter("read_end_ns")


class Tick:
    """A sample that has readings, and its figures across the devices."""

    def __init__(self, sample: Sample, interval_ns: int, earlier_uuids: tuple[str, ...]) -> None:
        # The first three fields of a Reading, as columns.
        uuids, utilizations, sizes_bytes = islice(zip(*sample.readings, strict=True), 3)
        self.sample = sample
        self.time_ns = sample.time_ns
        # Sharing the earlier tuple saves hashing and comparing new copies of the same strings.
        self.uuids: tuple[str, ...] = earlier_uuids if uuids == earlier_uuids else uuids
        self.utilizations: Sequence[float | None] = utilizations
        self.load = load_of(utilizations, interval_ns)
        self.is_spread_out = any(map(_read_end_ns, sample.readings))  # each device has its own time
        self.lacks_memory = None in sizes_bytes
        self.used_bytes: dict[str, int] = dict(zip(self.uuids, sizes_bytes, strict=True))  # where known
        if self.lacks_memory:
            self.used_bytes = {uuid: size for uuid, size in self.used_bytes.items() if size is not None}


class TickMaker:
    """Makes one run's ticks."""

    def __init__(self, interval_ns: int) -> None:
        self._interval_ns = interval_ns
        self._uuids: tuple[str, ...] = ()  # those of the latest tick

    def with_ticks(self, records: Iterable[Record]) -> list[Record | Tick]:
        """Returns the records, with a Tick in place of each sample that has readings."""
        converted: list[Record | Tick] = []
        for record in records:
            if type(record) is Sample and record.readings:
                tick = Tick(record, self._interval_ns, self._uuids)
                self._uuids = tick.uuids
                converted.append(tick)
            else:
                converted.append(record)
        return converted
