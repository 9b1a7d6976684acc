"""All vendors' samplers, for an event loop to drive. Nothing here blocks.

After a second's sleep the CPU's caches are cold, and each function that a tick touches costs microseconds.
So a tick's path, here and in the modules that it calls, has plain loops and returns early when all is well.
"""

from collections.abc import Callable, Mapping, Sequence

from ci_gpu.model.devices import Container
from ci_gpu.model.errors import Warn
from ci_gpu.model.records import Gap, GapReason, Record
from ci_gpu.sampler.protocol import Pace, ProbePlan
from ci_gpu.sampler.supervisor.keeper import Supervisor
from ci_gpu.sampler.supervisor.plans import NO_DRIVER
from ci_gpu.sampler.supervisor.vendor_sampler import VendorSampler


class Sampler:
    """It starts no probe until `resume`."""

    def __init__(
        self,
        plans: Sequence[ProbePlan],
        environ: Mapping[str, str],
        start_ns: int,
        emit: Callable[[Record], None],
        warn: Warn,
    ) -> None:
        self._emit = emit
        self._vendors = [
            VendorSampler(Supervisor(plan, environ), start_ns, emit, self._emit_gap, warn) for plan in plans
        ]

    def why_empty(self) -> str | None:
        """Why there will never be anything to sample, once that is certain."""
        reasons = []
        for vendor in self._vendors:
            if vendor.why_empty is None:
                return None
            reasons.append(vendor.why_empty)
        return "; ".join(reasons) or NO_DRIVER

    def has_answered(self) -> bool:
        return all(vendor.has_answered or vendor.why_empty for vendor in self._vendors)

    def narrow_to(self, container: Container) -> None:
        for vendor in self._vendors:
            vendor.supervisor.plan = vendor.supervisor.plan._replace(container=container)

    def set_pace(self, pace: Pace) -> None:
        for vendor in self._vendors:
            vendor.set_pace(pace)

    def note_overlapping_test(self) -> None:
        for vendor in self._vendors:
            if heartbeat := vendor.supervisor.heartbeat:
                heartbeat.count_overlapping_test()

    def hold(self, reason: GapReason, now_ns: int) -> None:
        for vendor in self._vendors:
            vendor.hold(reason, now_ns)

    def resume(self) -> None:
        for vendor in self._vendors:
            vendor.resume()

    def holds_driver(self, now_ns: int) -> bool:
        return sum(vendor.supervisor.holds_driver(now_ns) for vendor in self._vendors) > 0

    def descriptors(self) -> list[int]:
        descriptors = []
        for vendor in self._vendors:
            descriptors += vendor.supervisor.descriptors()
        return descriptors

    def next_wake_ns(self, now_ns: int, latest_ns: int) -> int:
        for vendor in self._vendors:
            for time_ns in vendor.wake_times_ns(now_ns):
                if time_ns < latest_ns:
                    latest_ns = time_ns
        return latest_ns

    def receive(self, readable: list[int], now_ns: int) -> None:
        for vendor in self._vendors:
            vendor.receive(readable, now_ns)

    def ask_last_read(self, now_ns: int, *, reads_memory: bool) -> None:
        """Ends the ticks. Call `receive` while `is_on_last_read`, then `hold` or `finish`."""
        for vendor in self._vendors:
            vendor.ask_last_read(now_ns, reads_memory=reads_memory)

    def is_on_last_read(self) -> bool:
        return any(vendor.is_on_last_read for vendor in self._vendors)

    def finish(self, now_ns: int) -> None:
        for vendor in self._vendors:
            vendor.finish(now_ns)

    def _emit_gap(self, vendor: VendorSampler, gap: Gap) -> None:
        """A vendor's gap covers its own devices, which are all devices only if no other vendor has any."""
        others = [other for other in self._vendors if other is not vendor and other.why_empty is None]
        alone = not any(other.devices for other in others)
        if vendor.devices:
            uuids = gap.uuids or tuple(device.uuid for device in vendor.devices)
            self._emit(gap._replace(uuids=() if alone and len(uuids) == len(vendor.devices) else uuids))
        elif alone and all(self._vendors.index(vendor) < self._vendors.index(other) for other in others):
            self._emit(gap)
