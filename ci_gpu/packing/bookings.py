"""The job's bookings of memory, and the rules by which a test may start.

A member is a process that runs tests. A position is an index among the job's devices.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, Sequence

from .feed import PublishedDevice, Readings

_PATIENCE_NS = 10 * 10**9  # for an idle process to exit, or for a reading to show that it has


@dataclass(eq=False)
class LedgerMember:
    """One process's entry in the bookings. Each list is in the order of the job's devices."""

    identity: str  # `procfs.identity` of the process
    booked_bytes: list[int]  # for its test, with all that it holds
    held_bytes: list[int]  # between tests, by its own account
    measured_bytes: list[int]  # by the last reading, or what it may hold until the next
    uses: list[bool]  # whether its test may use the device
    has_used: list[bool]  # whether any of its tests may have, and so left a context there
    state: Literal["idle", "waiting", "running"] = "idle"
    since_ns: int = 0  # when it asked for its test, or else fell idle
    is_alone: bool = False  # no other test may run beside its test
    ran_concurrently: bool = False  # another test has run beside its test
    rotation: int = 0  # the position that its mask puts first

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
        """What the process takes of a device while it runs no test."""
        if self.state == "running":
            return self.held_bytes[position]
        return max(self.held_bytes[position], self.measured_bytes[position])

    def running_bytes(self, position: int) -> int:
        """What the process takes of a device while its test runs."""
        return max(self.booked_bytes[position], self.held_bytes[position], self.measured_bytes[position])

    def claimed_bytes(self, position: int) -> int:
        """What the process takes of a device in its present state."""
        return self.running_bytes(position) if self.state == "running" else self.idle_bytes(position)


@dataclass
class Bookings:
    """What all the job's processes have booked, and what else is on the devices."""

    members: dict[str, LedgerMember] = field(default_factory=dict)  # by each one's slot in the ledger
    others_bytes: dict[str, int] = field(default_factory=dict)  # by UUID: what no member accounts for
    freed_ns: int = 0  # an earlier reading may show memory that has since been given back

    def claimed_bytes(self, position: int) -> int:
        """What all the members together take of a device."""
        return sum(member.claimed_bytes(position) for member in self.members.values())

    def take_readings(self, devices: Sequence[PublishedDevice]) -> None:
        """Divides each device's used memory between the members and other processes."""
        for position, device in enumerate(devices):
            if device.read_ns > self.freed_ns:
                self._take_reading(position, device)

    def may_start(self, asker: LedgerMember, readings: Readings, now_ns: int) -> bool:
        """Whether a waiting member's test may start now."""
        running = self._others(asker, "running")
        if any(member.is_alone for member in running):
            return False
        if self._is_blocked(asker, readings):
            return not running and self._is_last_resort(asker, readings, now_ns)
        ahead = self._ahead_in_the_queue(asker, readings)
        if asker.is_alone:
            return not running and not ahead
        if not self._fits(asker, running, readings):
            return False
        return all(self._may_overtake(asker, member, readings) for member in ahead)

    def start(self, asker: LedgerMember, readings: Readings) -> None:
        """Notes that a waiting member's test starts."""
        running = self._others(asker, "running")
        asker.is_alone |= self._is_blocked(asker, readings)
        asker.state = "running"
        for position, is_used in enumerate(asker.uses):
            asker.has_used[position] |= is_used
        asker.ran_concurrently = bool(running)
        for member in running:
            member.ran_concurrently = True

    def _take_reading(self, position: int, device: PublishedDevice) -> None:
        rest_bytes = device.used_bytes
        unlisted = []  # the members that the driver's list of processes has no size for
        for member in self.members.values():
            member.measured_bytes[position] = device.listed_bytes(member.identity)
            rest_bytes -= member.measured_bytes[position]
            if not member.measured_bytes[position]:
                unlisted.append(member)
        others_bytes = rest_bytes - sum(member.claimed_bytes(position) for member in unlisted)
        # A test that uses less than it has booked hides as much of the others' memory.
        if any(member.claimed_bytes(position) > member.held_bytes[position] for member in unlisted):
            earlier_bytes = self.others_bytes.get(device.uuid, 0)
            others_bytes = max(others_bytes, min(earlier_bytes, rest_bytes))
        self.others_bytes[device.uuid] = max(0, others_bytes)

    def _others(self, asker: LedgerMember, state: str) -> list[LedgerMember]:
        """The other members that are in this state."""
        return [member for member in self.members.values() if member is not asker and member.state == state]

    def _ahead_in_the_queue(self, asker: LedgerMember, readings: Readings) -> list[LedgerMember]:
        """The members that asked earlier, and wait only for tests to end."""
        earlier = [member for member in self._others(asker, "waiting") if member.since_ns < asker.since_ns]
        return [member for member in earlier if not self._is_blocked(member, readings)]

    def _may_overtake(self, asker: LedgerMember, earlier: LedgerMember, readings: Readings) -> bool:
        """Whether starting the asker's test leaves room for one that was asked for earlier.

        That one then waits only for the tests that were running when it asked.
        """
        if earlier.is_alone:
            return False
        running = self._others(asker, "running")
        overtakers = [member for member in running if member.since_ns > earlier.since_ns]
        return self._fits(earlier, [asker, *overtakers], readings)

    def _is_blocked(self, member: LedgerMember, readings: Readings) -> bool:
        """Whether its test has to wait for other processes to exit, and not only for their tests to end."""
        return not self._fits(member, [], readings)

    def _is_last_resort(self, asker: LedgerMember, readings: Readings, now_ns: int) -> bool:
        """Whether waiting can make no more room for a blocked test, so that it may as well try."""
        for member in self._others(asker, "waiting"):
            if not self._is_blocked(member, readings):
                return False
            if _rank_when_blocked(member, readings) < _rank_when_blocked(asker, readings):
                return False
        may_exit_soon = any(now_ns - member.since_ns < _PATIENCE_NS for member in self._others(asker, "idle"))
        if may_exit_soon:
            return False
        if now_ns - self.freed_ns >= _PATIENCE_NS:
            return True
        has_outdated_reading = any(0 < device.read_ns <= self.freed_ns for device in readings.devices)
        return not has_outdated_reading

    def _fits(self, asker: LedgerMember, running: Sequence[LedgerMember], readings: Readings) -> bool:
        """Whether the asker's test fits if those members run theirs, and the rest are idle."""
        others = [member for member in self.members.values() if member is not asker]
        for position, device in enumerate(readings.devices):
            needs_sole_use = device.is_exclusive and asker.uses[position]
            if needs_sole_use and any(other.has_used[position] for other in others):
                return False
            if asker.booked_bytes[position] <= asker.held_bytes[position]:
                continue
            taken_bytes = self.others_bytes.get(device.uuid, 0) + asker.running_bytes(position)
            for other in others:
                taken_bytes += (
                    other.running_bytes(position) if other in running else other.idle_bytes(position)
                )
            if taken_bytes > device.capacity_bytes:
                return False
        return True


def _rank_when_blocked(member: LedgerMember, readings: Readings) -> tuple[bool, int, int]:
    """Orders blocked tests. First comes the process that has an exclusive device, then the smallest test."""
    used_devices = [device for device, has_used in zip(readings.devices, member.has_used) if has_used]
    has_exclusive_device = any(device.is_exclusive for device in used_devices)
    return not has_exclusive_device, sum(member.booked_bytes), member.since_ns
