"""The job's bookings of memory, and the rules by which a test may start.

A member is a process that runs tests. A position is an index among the job's devices. A waiting test is
blocked if it would not fit even with no other test running, because of what idle processes hold.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, Sequence

from .feed import PublishedDevice, Readings

# How long a blocked test waits for an idle process to exit, or for a reading to show the freed memory.
_EXIT_TIMEOUT_NS = 10 * 10**9


@dataclass(eq=False)
class LedgerMember:
    """One process's entry in the bookings. Each list is indexed by device position."""

    identity: str  # `procfs.identity` of the process
    booked_bytes: list[int]  # booked for the process's test, including what the process already holds
    held_bytes: list[int]  # what the process holds between tests, by its own account
    # What the latest reading shows for the process. After a test, what the process may still hold until the
    # next reading.
    measured_bytes: list[int]
    uses: list[bool]  # whether the process's test may use the device
    has_used: list[bool]  # whether any test of the process may have used the device and left a context
    state: Literal["idle", "waiting", "running"] = "idle"
    since_ns: int = 0  # when the process asked to start its test, or when it became idle
    is_alone: bool = False  # whether the process's test must run with no other test in parallel
    ran_concurrently: bool = False  # whether another test has run in parallel with the process's test
    rotation: int = 0  # the position of the device that the process's mask puts first

    @classmethod
    def new(cls, identity: str, device_count: int) -> LedgerMember:
        """Makes the entry of a process that has run nothing yet."""
        return cls(
            identity,
            booked_bytes=[0] * device_count,
            held_bytes=[0] * device_count,
            measured_bytes=[0] * device_count,
            uses=[False] * device_count,
            has_used=[False] * device_count,
        )

    def idle_bytes(self, position: int) -> int:
        """The memory that the process would occupy on a device while running no test."""
        if self.state == "running":
            return self.held_bytes[position]
        return max(self.held_bytes[position], self.measured_bytes[position])

    def running_bytes(self, position: int) -> int:
        """The memory that the process would occupy on a device while running its test."""
        return max(self.booked_bytes[position], self.held_bytes[position], self.measured_bytes[position])

    def claimed_bytes(self, position: int) -> int:
        """The memory that the process occupies on a device in its current state."""
        return self.running_bytes(position) if self.state == "running" else self.idle_bytes(position)


@dataclass
class Bookings:
    """What all the job's processes have booked, and what else is on the devices."""

    members: dict[str, LedgerMember] = field(default_factory=dict)  # keyed by the member's slot in the ledger
    # The used memory that no member accounts for, keyed by the device's UUID.
    others_bytes: dict[str, int] = field(default_factory=dict)
    freed_ns: int = 0  # when a member last freed memory; readings up to this time are outdated

    def claimed_bytes(self, position: int) -> int:
        """The memory that all members together occupy on a device."""
        return sum(member.claimed_bytes(position) for member in self.members.values())

    def apply_readings(self, devices: Sequence[PublishedDevice]) -> None:
        """Divides each device's used memory between members and other processes.

        Outdated readings are ignored.
        """
        for position, device in enumerate(devices):
            if device.read_ns > self.freed_ns:
                self._apply_reading(position, device)

    def may_start(self, requester: LedgerMember, readings: Readings, now_ns: int) -> bool:
        """Whether a waiting member's test may start now."""
        running = self._others(requester, "running")
        if any(member.is_alone for member in running):
            return False
        if self._is_blocked(requester, readings):
            return not running and self._is_waiting_futile(requester, readings, now_ns)
        ahead = self._ahead_in_the_queue(requester, readings)
        if requester.is_alone:
            return not running and not ahead
        if not self._fits(requester, running, readings):
            return False
        return all(self._may_overtake(requester, member, readings) for member in ahead)

    def start(self, requester: LedgerMember, readings: Readings) -> None:
        """Records that a waiting member's test starts."""
        running = self._others(requester, "running")
        requester.is_alone |= self._is_blocked(requester, readings)
        requester.state = "running"
        for position, is_used in enumerate(requester.uses):
            requester.has_used[position] |= is_used
        requester.ran_concurrently = bool(running)
        for member in running:
            member.ran_concurrently = True

    def _apply_reading(self, position: int, device: PublishedDevice) -> None:
        unattributed_bytes = device.used_bytes
        unlisted = []  # the members for which the driver's process list gives no size
        for member in self.members.values():
            member.measured_bytes[position] = device.listed_bytes(member.identity)
            unattributed_bytes -= member.measured_bytes[position]
            if not member.measured_bytes[position]:
                unlisted.append(member)
        others_bytes = unattributed_bytes - sum(member.claimed_bytes(position) for member in unlisted)
        # A test may use less than it has booked, and subtracting its whole booking would then underestimate
        # the other processes' memory. So keep the earlier estimate, as far as the reading allows.
        if any(member.claimed_bytes(position) > member.held_bytes[position] for member in unlisted):
            earlier_bytes = self.others_bytes.get(device.uuid, 0)
            others_bytes = max(others_bytes, min(earlier_bytes, unattributed_bytes))
        self.others_bytes[device.uuid] = max(0, others_bytes)

    def _others(self, requester: LedgerMember, state: str) -> list[LedgerMember]:
        """The other members that are in this state."""
        return [
            member for member in self.members.values() if member is not requester and member.state == state
        ]

    def _ahead_in_the_queue(self, requester: LedgerMember, readings: Readings) -> list[LedgerMember]:
        """The members that have waited longer than the requester, and whose tests are not blocked."""
        earlier = [
            member for member in self._others(requester, "waiting") if member.since_ns < requester.since_ns
        ]
        return [member for member in earlier if not self._is_blocked(member, readings)]

    def _may_overtake(self, requester: LedgerMember, earlier: LedgerMember, readings: Readings) -> bool:
        """Whether the requester's test may start before the test of a member that has waited longer.

        It may if it leaves room for the earlier test. The earlier test then waits only for the tests that
        were already running when it was requested, so it cannot starve.
        """
        if earlier.is_alone:
            return False
        running = self._others(requester, "running")
        overtakers = [member for member in running if member.since_ns > earlier.since_ns]
        return self._fits(earlier, [requester, *overtakers], readings)

    def _is_blocked(self, member: LedgerMember, readings: Readings) -> bool:
        """Whether the member's test must wait for other processes to exit, not just to become idle."""
        return not self._fits(member, [], readings)

    def _is_waiting_futile(self, requester: LedgerMember, readings: Readings, now_ns: int) -> bool:
        """Whether waiting cannot make more room for a blocked test, so that the test may as well start."""
        for member in self._others(requester, "waiting"):
            if not self._is_blocked(member, readings):
                return False
            if _rank_when_blocked(member, readings) < _rank_when_blocked(requester, readings):
                return False
        may_exit_soon = any(
            now_ns - member.since_ns < _EXIT_TIMEOUT_NS for member in self._others(requester, "idle")
        )
        if may_exit_soon:
            return False
        if now_ns - self.freed_ns >= _EXIT_TIMEOUT_NS:
            return True
        has_outdated_reading = any(0 < device.read_ns <= self.freed_ns for device in readings.devices)
        return not has_outdated_reading

    def _fits(self, requester: LedgerMember, running: Sequence[LedgerMember], readings: Readings) -> bool:
        """Whether the requester's test fits while the `running` members run tests and all others are idle."""
        others = [member for member in self.members.values() if member is not requester]
        for position, device in enumerate(readings.devices):
            needs_sole_use = device.is_exclusive and requester.uses[position]
            if needs_sole_use and any(other.has_used[position] for other in others):
                return False
            if requester.booked_bytes[position] <= requester.held_bytes[position]:
                continue  # The process already holds all that its test needs on this device.
            taken_bytes = self.others_bytes.get(device.uuid, 0) + requester.running_bytes(position)
            for other in others:
                taken_bytes += (
                    other.running_bytes(position) if other in running else other.idle_bytes(position)
                )
            if taken_bytes > device.capacity_bytes:
                return False
        return True


def _rank_when_blocked(member: LedgerMember, readings: Readings) -> tuple[bool, int, int]:
    """The sort key of a blocked test; the lowest starts first.

    A process that occupies a device in exclusive mode comes first, then the smallest test, then the oldest.
    """
    used_devices = [device for device, has_used in zip(readings.devices, member.has_used) if has_used]
    has_exclusive_device = any(device.is_exclusive for device in used_devices)
    return not has_exclusive_device, sum(member.booked_bytes), member.since_ns
