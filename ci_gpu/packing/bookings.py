"""The job's bookings of memory, and the rules by which a test may start."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, Sequence

from .feed import DeviceState, Readings

_PATIENCE_NS = 10 * 10**9  # for an idle process to leave, or for a reading to show that it has


@dataclass
class Member:
    """A process that runs tests. Each list is in the order of the job's devices."""

    identity: str
    booked_bytes: list[int]  # for its test, with all that it holds
    held_bytes: list[int]  # between tests, by its own account
    measured_bytes: list[int]  # by the last reading, or what it may hold until the next
    uses: list[bool]  # whether its test may use the device
    has_used: list[bool]  # whether any of its tests may have, and so left a context there
    state: Literal["idle", "waiting", "running"] = "idle"
    since_ns: int = 0  # when it asked for its test, or else fell idle
    is_alone: bool = False  # no other test may run beside its test
    ran_concurrently: bool = False  # another test has run beside its test
    rotation: int = 0  # of its mask

    @classmethod
    def new(cls, identity: str, device_count: int) -> Member:
        """A member that has run nothing yet."""
        return cls(
            identity,
            booked_bytes=[0] * device_count,
            held_bytes=[0] * device_count,
            measured_bytes=[0] * device_count,
            uses=[False] * device_count,
            has_used=[False] * device_count,
        )

    def idle_bytes(self, place: int) -> int:
        """What it takes of a device while it runs no test."""
        if self.state == "running":
            return self.held_bytes[place]
        return max(self.held_bytes[place], self.measured_bytes[place])

    def running_bytes(self, place: int) -> int:
        """What it takes of a device while its test runs."""
        return max(self.booked_bytes[place], self.held_bytes[place], self.measured_bytes[place])

    def claimed_bytes(self, place: int) -> int:
        """What it takes of a device now."""
        return self.running_bytes(place) if self.state == "running" else self.idle_bytes(place)


@dataclass
class Bookings:
    """What all the job's processes have booked, and what else is on the devices."""

    members: dict[str, Member] = field(default_factory=dict)  # by slot
    others_bytes: dict[str, int] = field(default_factory=dict)  # by UUID: what no member accounts for
    freed_ns: int = 0  # an earlier reading may show memory that has since been given back

    def take_readings(self, devices: Sequence[DeviceState]) -> None:
        """Divides each device's used memory between the members and the others."""
        for place, device in enumerate(devices):
            if device.read_ns > self.freed_ns:
                self._take_reading(place, device)

    def may_start(self, asker: Member, readings: Readings, now_ns: int) -> bool:
        """Whether a waiting member's test may start now."""
        running = self._others(asker, "running")
        if any(member.is_alone for member in running):
            return False
        if self._is_blocked(asker, readings):
            return not running and self._is_last_resort(asker, readings, now_ns)
        earlier = [
            member
            for member in self._others(asker, "waiting")
            if member.since_ns < asker.since_ns and not self._is_blocked(member, readings)
        ]
        if asker.is_alone:
            return not running and not earlier
        if not self._fits(asker, running, readings):
            return False
        return all(self._may_pass(asker, member, readings) for member in earlier)

    def start(self, asker: Member, readings: Readings) -> None:
        """Notes that a waiting member's test starts."""
        running = self._others(asker, "running")
        asker.is_alone |= self._is_blocked(asker, readings)
        asker.state = "running"
        asker.has_used = [before or now for before, now in zip(asker.has_used, asker.uses)]
        asker.ran_concurrently = bool(running)
        for member in running:
            member.ran_concurrently = True

    def _take_reading(self, place: int, device: DeviceState) -> None:
        holders = device.holders or {}
        rest_bytes = device.used_bytes
        unlisted = []
        for member in self.members.values():
            member.measured_bytes[place] = holders.get(member.identity, 0)
            rest_bytes -= member.measured_bytes[place]
            if not member.measured_bytes[place]:
                unlisted.append(member)
        least_bytes = rest_bytes - sum(member.claimed_bytes(place) for member in unlisted)
        # A test that uses less than it has booked hides as much of the others' memory.
        if any(member.claimed_bytes(place) > member.held_bytes[place] for member in unlisted):
            least_bytes = max(least_bytes, min(self.others_bytes.get(device.uuid, 0), rest_bytes))
        self.others_bytes[device.uuid] = max(0, least_bytes)

    def _others(self, asker: Member, state: str) -> list[Member]:
        return [member for member in self.members.values() if member is not asker and member.state == state]

    def _may_pass(self, asker: Member, earlier: Member, readings: Readings) -> bool:
        """Whoever asked earlier waits only for the tests that were running by then."""
        if earlier.is_alone:
            return False
        passed = [member for member in self._others(asker, "running") if member.since_ns > earlier.since_ns]
        return self._fits(earlier, [asker, *passed], readings)

    def _is_blocked(self, member: Member, readings: Readings) -> bool:
        """Whether its test has to wait for other processes to leave, and not only for their tests to end."""
        return not self._fits(member, [], readings)

    def _is_last_resort(self, asker: Member, readings: Readings, now_ns: int) -> bool:
        """Whether waiting can make no more room for a blocked test, so that it may as well try."""
        for member in self._others(asker, "waiting"):
            if not self._is_blocked(member, readings):
                return False
            if _rank_when_blocked(member, readings) < _rank_when_blocked(asker, readings):
                return False
        if any(now_ns - member.since_ns < _PATIENCE_NS for member in self._others(asker, "idle")):
            return False
        is_unread = any(0 < device.read_ns <= self.freed_ns for device in readings.devices)
        awaits_reading = is_unread and now_ns - self.freed_ns < _PATIENCE_NS
        return not awaits_reading

    def _fits(self, asker: Member, running: Sequence[Member], readings: Readings) -> bool:
        """Whether the asker's test fits if those members run theirs, and the rest are idle."""
        others = [member for member in self.members.values() if member is not asker]
        for place, device in enumerate(readings.devices):
            if device.is_exclusive and asker.uses[place] and any(other.has_used[place] for other in others):
                return False
            if asker.booked_bytes[place] <= asker.held_bytes[place]:
                continue
            taken_bytes = self.others_bytes.get(device.uuid, 0) + asker.running_bytes(place)
            for other in others:
                is_running = any(other is member for member in running)
                taken_bytes += other.running_bytes(place) if is_running else other.idle_bytes(place)
            if taken_bytes > device.capacity_bytes:
                return False
        return True


def _rank_when_blocked(member: Member, readings: Readings) -> tuple[bool, int, int]:
    """The lowest goes first: whoever has an exclusive device, and then the likeliest to fit."""
    has_exclusive = any(
        used and device.is_exclusive for used, device in zip(member.has_used, readings.devices)
    )
    return not has_exclusive, sum(member.booked_bytes), member.since_ns
