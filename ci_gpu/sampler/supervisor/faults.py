"""Turns what devices say of their health, and their silences, into faults. Each is told once."""

from collections.abc import Iterable, Iterator, Sequence

from ci_gpu.model.devices import Health, RecoveryAction
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Blame, Fault
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings import timeouts

REMAP_FAILED = "a faulty memory row could not be remapped"
_MINOR_ALARM = "warning"
# A corrected error changes no result, so it is no reason to blame the node for a failure.
_ECC_KINDS: dict[str, Blame] = {"uncorrected": "hardware", "corrected": "unknown"}
_REMAPS = {
    "remap_pending": "a faulty memory row needs a reset of the GPU to be remapped",
    "remap_failed": REMAP_FAILED,
}
_RECOVERY_ACTIONS: dict[RecoveryAction, tuple[Blame, str]] = {
    "reset": ("hardware", "the driver says that the GPU needs a reset"),
    "reboot": ("hardware", "the driver says that the node needs a reboot"),
    "drain_and_reset": ("hardware", "the driver says that the GPU needs a reset once its work has ended"),
    "other": ("unknown", "the driver says that the GPU's links to its peers need recovery"),
}


class FaultDetector:
    """It outlives the probes, so what changes while one is replaced or paused is still the job's."""

    def __init__(self) -> None:
        self.health: dict[str, Health] = {}
        self._lost: set[str] = set()
        self._answered: set[str] = set()
        self._failing_since_ns: dict[str, int] = {}
        self._unresponsive: set[str] = set()
        self._blamed: set[str] = set()  # devices with a fault of the hardware

    def needs_reset(self, uuid: str) -> bool:
        return self.health.get(uuid, Health(uuid)).recovery_action in ("reset", "reboot", "drain_and_reset")

    def note(self, fault: Fault) -> bool:
        """To be called with every fault. Returns whether it is news."""
        is_repeat = fault.kind == "lost" and fault.uuid in self._lost
        if fault.kind == "lost":
            self._lost.add(fault.uuid)
        if fault.blame == "hardware":
            self._blamed.add(fault.uuid)
        return not is_repeat

    def in_health(self, part: Health) -> list[Fault]:
        before = self.health.get(part.uuid, Health(part.uuid))
        self.health[part.uuid] = Health._make(
            old if new is None else new for old, new in zip(before, part, strict=True)
        )
        return [*_new_ecc_errors(before, part), *_new_remaps(before, part), *_new_verdicts(before, part)]

    def in_readings(self, readings: Sequence[Reading], now_ns: int) -> list[Fault]:
        faults = []
        for reading in readings:
            uuid = reading.uuid
            if reading.utilization is not None or reading.memory_used_bytes is not None:
                self._answered.add(uuid)
                if self._failing_since_ns or self._lost:
                    self._recover(uuid)
            elif reading.status == "lost":
                faults.append(_lost(uuid))
            elif reading.status == "error":
                faults += self.in_silence([uuid], now_ns, now_ns)
        return faults

    def in_silence(self, uuids: Iterable[str], since_ns: int, now_ns: int) -> list[Fault]:
        """These devices hang or give errors. Where one holds up a tool or the driver, they are one fault."""
        failing = [
            uuid for uuid in uuids if uuid in self._answered and uuid not in self._unresponsive | self._lost
        ]
        starts_ns = [self._failing_since_ns.setdefault(uuid, since_ns) for uuid in failing]
        if not failing or now_ns - min(starts_ns) < timeouts.UNRESPONSIVE_S * NS_PER_S:
            return []
        self._unresponsive.update(failing)
        return [self._unresponsive_fault(failing[starts_ns.index(min(starts_ns))], len(failing) - 1)]

    def is_failing(self, uuid: str) -> bool:
        return uuid in self._failing_since_ns

    def restart_silences(self) -> None:
        """For time in which nobody asked."""
        for uuid in self._failing_since_ns.keys() - self._unresponsive:
            del self._failing_since_ns[uuid]

    def _recover(self, uuid: str) -> None:
        self._failing_since_ns.pop(uuid, None)
        self._unresponsive.discard(uuid)
        self._lost.discard(uuid)

    def _unresponsive_fault(self, uuid: str, others: int) -> Fault:
        # A container that has lost its access to the devices looks just the same.
        blame: Blame = "hardware" if uuid in self._blamed else "unknown"
        message = f"the device has hung or given errors for {timeouts.UNRESPONSIVE_S:g} s"
        message += f", and {others} more with it, of which any may be the cause" if others else ""
        return Fault(0, uuid, "unresponsive", blame, message)


def _lost(uuid: str) -> Fault:
    return Fault(0, uuid, "lost", "hardware", "the driver has lost the device")


def _new_ecc_errors(before: Health, now: Health) -> Iterator[Fault]:
    """The counts date from the driver's loading, so only their growth belongs to the job."""
    for word, blame in _ECC_KINDS.items():
        earlier = getattr(before, f"{word}_errors")
        count = getattr(now, f"{word}_errors")
        if earlier is not None and (new := (count or 0) - earlier) > 0:
            yield Fault(0, now.uuid, "ecc", blame, f"{new} new {word} ECC error{'s' * (new > 1)}", new)


def _new_remaps(before: Health, now: Health) -> Iterator[Fault]:
    for field, message in _REMAPS.items():
        if getattr(now, field) and not getattr(before, field):
            yield _lasting(Fault(0, now.uuid, "row_remap", "hardware", message), getattr(before, field))


def _new_verdicts(before: Health, now: Health) -> Iterator[Fault]:
    if now.is_lost:
        yield _lost(now.uuid)
    if now.recovery_action in _RECOVERY_ACTIONS and now.recovery_action != before.recovery_action:
        assert now.recovery_action
        fault = Fault(0, now.uuid, "recovery", *_RECOVERY_ACTIONS[now.recovery_action])
        lets_work_go_on = now.recovery_action in ("drain_and_reset", "other")
        yield _lasting(fault, before.recovery_action) if lets_work_go_on else fault
    if now.alarm and now.alarm != before.alarm:
        blame: Blame = "unknown" if now.alarm == _MINOR_ALARM else "hardware"
        yield Fault(0, now.uuid, "health", blame, f"the driver gives its health as {now.alarm}")


def _lasting(fault: Fault, earlier_state: object) -> Fault:
    """For a state that harms no later work: if the first look shows it, it is not this job's."""
    return fault._replace(blame="unknown", preexisting=True) if earlier_state is None else fault
