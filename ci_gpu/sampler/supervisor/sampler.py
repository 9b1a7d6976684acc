"""Samples all vendors' devices, driven by the sidecar's event loop. Nothing here blocks.

After a second's sleep the CPU's caches are cold, and each function that a tick calls costs microseconds. The
tick path, here and in the modules it calls, therefore uses plain loops and returns early when it can.
"""

from collections.abc import Callable, Mapping, Sequence

from ci_gpu.model.devices import Container
from ci_gpu.model.errors import Warn
from ci_gpu.model.records import Gap, GapReason, Record, Task
from ci_gpu.sampler.protocol import FollowTasks, Pace, ProbePlan
from ci_gpu.sampler.supervisor.explanations import NO_DRIVER
from ci_gpu.sampler.supervisor.launch import LaunchedProbe
from ci_gpu.sampler.supervisor.probe_supervisor import ProbeSupervisor
from ci_gpu.sampler.supervisor.vendor_sampler import VendorSampler


class Sampler:
    """Has a `VendorSampler` for each plan, and drives them together.

    No driver is opened until `resume`. The event loop then waits as `prepare_wait` says, and calls
    `receive`.
    """

    def __init__(
        self,
        plans: Sequence[ProbePlan],
        environ: Mapping[str, str],
        start_ns: int,
        emit: Callable[[Record], None],
        warn: Warn,
        launched: Mapping[str, LaunchedProbe],
    ) -> None:
        self._emit = emit
        self._task_pids: frozenset[int] = frozenset()
        supervisors = [ProbeSupervisor(plan, environ, launched.get(plan.vendor)) for plan in plans]
        self._vendors = [
            VendorSampler(supervisor, start_ns, emit, self._emit_gap, warn) for supervisor in supervisors
        ]

    def why_empty(self) -> str | None:
        """Returns why there will never be anything to sample, once that is certain."""
        reasons = []
        for vendor in self._vendors:
            if vendor.why_empty is None:
                return None
            reasons.append(vendor.why_empty)
        return "; ".join(reasons) if reasons else NO_DRIVER

    def has_answered(self) -> bool:
        """Whether every vendor has sent a sample, has failed, or is known to have no devices."""
        return all(vendor.has_answered or vendor.why_empty for vendor in self._vendors)

    def narrow_to(self, container: Container) -> None:
        """Restricts the probes that start from now on to this container's devices."""
        for vendor in self._vendors:
            vendor.supervisor.plan = vendor.supervisor.plan._replace(container=container)

    def set_pace(self, pace: Pace) -> None:
        """Sets how often memory is read between ticks."""
        for vendor in self._vendors:
            vendor.set_pace(pace)

    def notice_task(self, record: Record) -> None:
        """Tells the probes if a task that shares this sampler has started or ended."""
        if type(record) is not Task:
            return
        if record.exit_status is None:
            self._task_pids |= {record.pid}
        else:
            self._task_pids -= {record.pid}
        for vendor in self._vendors:
            vendor.follow_tasks(FollowTasks(self._task_pids))

    def note_overlapping_test(self) -> None:
        """Tells the probes that a test started or ended while another ran, so they list processes again."""
        for vendor in self._vendors:
            if heartbeat := vendor.supervisor.heartbeat:
                heartbeat.count_overlapping_test()

    def hold(self, reason: GapReason, now_ns: int) -> None:
        """Releases the drivers until `resume`. The time in between is recorded as a gap with this reason."""
        for vendor in self._vendors:
            vendor.hold(reason, now_ns)

    def resume(self) -> None:
        """Starts sampling, or resumes it after `hold`."""
        for vendor in self._vendors:
            vendor.resume()

    def holds_driver(self, now_ns: int) -> bool:
        """Whether any probe process still exists. It also sends due signals to dismissed probes."""
        # Build the whole list, because short-circuiting would skip some vendors' signals.
        answers = [vendor.supervisor.holds_driver(now_ns) for vendor in self._vendors]
        return any(answers)

    def descriptors(self) -> list[int]:
        """Returns the descriptors on which the probes' messages arrive."""
        descriptors = []
        for vendor in self._vendors:
            descriptors += vendor.supervisor.descriptors()
        return descriptors

    def prepare_wait(self, descriptors: list[int], now_ns: int, latest_ns: int) -> int:
        """Adds the probes' descriptors to a list, and returns when to call `receive` at the latest.

        That time is never after `latest_ns`.
        """
        for vendor in self._vendors:
            if probe := vendor.supervisor.healthy_probe:
                descriptors.append(probe.descriptor)
                times_ns = [probe.deadline_ns]
            else:
                descriptors += vendor.supervisor.descriptors()
                times_ns = vendor.wake_times_ns(now_ns)
            for time_ns in times_ns:
                if time_ns < latest_ns:
                    latest_ns = time_ns
        return latest_ns

    def receive(self, readable: list[int], now_ns: int) -> None:
        """Records what the probes have sent, and does whatever else is due."""
        for vendor in self._vendors:
            vendor.receive(readable, now_ns)

    def ask_last_read(self, now_ns: int, *, reads_memory: bool) -> None:
        """Stops the ticks, and asks the probes to read health once more.

        Call `receive` while `is_on_last_read`, and then `hold` or `finish`.
        """
        for vendor in self._vendors:
            vendor.ask_last_read(now_ns, reads_memory=reads_memory)

    def is_on_last_read(self) -> bool:
        """Whether a probe has yet to finish what `ask_last_read` asked for."""
        return any(vendor.is_on_last_read for vendor in self._vendors)

    def finish(self, now_ns: int) -> None:
        """Records the last gaps, and dismisses the probes."""
        for vendor in self._vendors:
            vendor.finish(now_ns)

    def _emit_gap(self, vendor: VendorSampler, gap: Gap) -> None:
        """Records a vendor's gap with the UUIDs that it covers. An empty tuple means all devices."""
        candidates = [other for other in self._vendors if other is vendor or other.why_empty is None]
        others_have_devices = any(other.devices for other in candidates if other is not vendor)
        if not vendor.devices:
            # Until some vendor finds a device, record only the first vendor's gap, which covers all devices.
            if vendor is candidates[0] and not others_have_devices:
                self._emit(gap)
            return
        uuids = gap.uuids or tuple(device.uuid for device in vendor.devices)
        covers_all = len(uuids) == len(vendor.devices) and not others_have_devices
        self._emit(gap._replace(uuids=() if covers_all else uuids))
