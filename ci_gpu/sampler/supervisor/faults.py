"""Detects faults from the devices' health reports, and from devices that stop answering."""

from collections.abc import Iterable, Iterator, Sequence

from ci_gpu.model.devices import Health, RecoveryAction
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Blame, Fault
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings import timeouts

REMAP_FAILED = "a faulty memory row could not be remapped"
_REMAP_PENDING = "a faulty memory row needs a reset of the GPU to be remapped"
_MINOR_ALARM = "warning"
_NO_TIME_NS = 0  # A placeholder. The time is set when the fault is recorded.
_RECOVERY_ACTIONS: dict[RecoveryAction | None, tuple[Blame, str]] = {
    "reset": ("hardware", "the driver says that the GPU needs a reset"),
    "reboot": ("hardware", "the driver says that the node needs a reboot"),
    "drain_and_reset": ("hardware", "the driver says that the GPU needs a reset once its work has ended"),
    "other": ("unknown", "the driver says that the GPU's links to its peers need recovery"),
}


class FaultDetector:
    """Tracks the state of one vendor's devices, and reports each fault once.

    It outlives the probes, so a change that happens while a probe is replaced or paused is still detected.
    """

    def __init__(self) -> None:
        self._health: dict[str, Health] = {}  # by UUID: the latest value of each field
        self._failing_since_ns: dict[str, int] = {}  # by UUID
        # These hold UUIDs.
        self._lost: set[str] = set()
        self._ever_answered: set[str] = set()
        self._unresponsive: set[str] = set()
        self._with_hardware_fault: set[str] = set()

    def needs_reset(self, uuid: str) -> bool:
        """Whether the driver says that a device needs a reset, or the node a reboot."""
        return self._health.get(uuid, Health(uuid)).recovery_action in ("reset", "reboot", "drain_and_reset")

    def note(self, fault: Fault) -> bool:
        """Registers a fault, and returns False if it repeats a lost device. Call it for every fault."""
        if fault.blame == "hardware":
            self._with_hardware_fault.add(fault.uuid)
        if fault.kind != "lost":
            return True
        is_new = fault.uuid not in self._lost
        self._lost.add(fault.uuid)
        return is_new

    def in_health(self, part: Health) -> list[Fault]:
        """Merges a partial health report into the device's state, and returns any new faults."""
        before = self._health.get(part.uuid, Health(part.uuid))
        merged = (old if new is None else new for old, new in zip(before, part, strict=True))
        self._health[part.uuid] = Health._make(merged)
        return [
            *_new_ecc_errors(before, part),
            *_new_remaps(before, part),
            *_new_driver_verdicts(before, part),
        ]

    def in_readings(self, readings: Sequence[Reading], now_ns: int) -> list[Fault]:
        """Returns the faults that a tick's readings show: devices that are lost, or keep giving errors."""
        faults = []
        # When no device is failing, `_note_recovery` can be skipped, which saves a call per reading.
        has_failing_devices = bool(self._failing_since_ns or self._lost)
        for reading in readings:
            uuid = reading.uuid
            if reading.utilization is not None or reading.memory_used_bytes is not None:
                self._ever_answered.add(uuid)
                if has_failing_devices:
                    self._note_recovery(uuid)
            elif reading.status == "lost":
                faults.append(_lost(uuid))
            elif reading.status == "error":
                faults += self.in_silence([uuid], now_ns, now_ns)
        return faults

    def in_silence(self, uuids: Iterable[str], since_ns: int, now_ns: int) -> list[Fault]:
        """Notes that these devices hang or return errors, and returns a fault once that has lasted too long.

        The devices share one fault, because any one of them may be blocking a tool or the whole driver.
        """
        candidates = self._ever_answered - self._unresponsive - self._lost
        failing = [uuid for uuid in uuids if uuid in candidates]
        if not failing:
            return []
        for uuid in failing:
            self._failing_since_ns.setdefault(uuid, since_ns)
        first_uuid = min(failing, key=self._failing_since_ns.__getitem__)
        if now_ns - self._failing_since_ns[first_uuid] < timeouts.UNRESPONSIVE_S * NS_PER_S:
            return []
        self._unresponsive.update(failing)
        return [self._unresponsive_fault(first_uuid, other_count=len(failing) - 1)]

    def is_failing(self, uuid: str) -> bool:
        """Whether a device has hung or given errors since its last good reading."""
        return uuid in self._failing_since_ns

    def restart_silences(self) -> None:
        """Resets the timers of failing devices, after a period in which they were not polled."""
        for uuid in self._failing_since_ns.keys() - self._unresponsive:
            del self._failing_since_ns[uuid]

    def _note_recovery(self, uuid: str) -> None:
        self._failing_since_ns.pop(uuid, None)
        self._unresponsive.discard(uuid)
        self._lost.discard(uuid)

    def _unresponsive_fault(self, uuid: str, other_count: int) -> Fault:
        # Blame the hardware only with other evidence: a container that lost device access looks the same.
        blame: Blame = "hardware" if uuid in self._with_hardware_fault else "unknown"
        message = f"the device has hung or given errors for {timeouts.UNRESPONSIVE_S:g} s"
        if other_count:
            message += f", and {other_count} more with it, of which any may be the cause"
        return Fault(_NO_TIME_NS, uuid, "unresponsive", blame, message)


def _lost(uuid: str) -> Fault:
    return Fault(_NO_TIME_NS, uuid, "lost", "hardware", "the driver has lost the device")


def _new_ecc_errors(before: Health, now: Health) -> Iterator[Fault]:
    """Finds new ECC errors. The counters run from driver load, so only their growth is reported."""
    counts: list[tuple[str, Blame, int | None, int | None]] = [
        ("uncorrected", "hardware", before.uncorrected_errors, now.uncorrected_errors),
        # A corrected error changes no result, so it is no reason to blame the node for a failure.
        ("corrected", "unknown", before.corrected_errors, now.corrected_errors),
    ]
    for kind, blame, earlier_count, count in counts:
        if earlier_count is None or count is None:
            continue
        new_count = count - earlier_count
        if new_count > 0:
            errors = "error" if new_count == 1 else "errors"
            yield Fault(
                _NO_TIME_NS, now.uuid, "ecc", blame, f"{new_count} new {kind} ECC {errors}", new_count
            )


def _new_remaps(before: Health, now: Health) -> Iterator[Fault]:
    """Finds memory rows that have begun to wait for a remapping, or whose remapping has failed."""
    states = [
        (_REMAP_PENDING, before.remap_pending, now.remap_pending),
        (REMAP_FAILED, before.remap_failed, now.remap_failed),
    ]
    for message, was_set, is_set in states:
        if is_set and not was_set:
            fault = Fault(_NO_TIME_NS, now.uuid, "row_remap", "hardware", message)
            yield _as_preexisting(fault) if was_set is None else fault


def _new_driver_verdicts(before: Health, now: Health) -> Iterator[Fault]:
    """Finds conditions that the driver newly reports: a lost device, a need for recovery, or an alarm."""
    if now.is_lost:
        yield _lost(now.uuid)
    if now.recovery_action in _RECOVERY_ACTIONS and now.recovery_action != before.recovery_action:
        blame, message = _RECOVERY_ACTIONS[now.recovery_action]
        fault = Fault(_NO_TIME_NS, now.uuid, "recovery", blame, message)
        lets_work_go_on = now.recovery_action in ("drain_and_reset", "other")
        is_first_look = before.recovery_action is None
        yield _as_preexisting(fault) if lets_work_go_on and is_first_look else fault
    if now.alarm and now.alarm != before.alarm:
        blame = "unknown" if now.alarm == _MINOR_ALARM else "hardware"
        yield Fault(_NO_TIME_NS, now.uuid, "health", blame, f"the driver gives its health as {now.alarm}")


def _as_preexisting(fault: Fault) -> Fault:
    """Marks a fault as predating the job.

    It is used for states that the first health read already shows, and that do not harm later work.
    """
    return fault._replace(blame="unknown", preexisting=True)
