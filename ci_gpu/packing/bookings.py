"""The job's bookings, and the rules by which a test may start. Each list of sizes is by device."""

from __future__ import annotations

from typing import Any, Iterable, Literal, Sequence

from .feed import DeviceState, Readings

# alone: no other test runs. last: nor is any other process left that could still finish.
Company = Literal["beside", "alone", "last"]
_GIVEN_UP_ON_NS = 10 * 10**9  # a process that has been without a test for so long may never leave


class Member:
    """A process that runs tests."""

    def __init__(self, identity: str, device_count: int, rotation: int = 0) -> None:
        self.identity, self.rotation = identity, rotation
        self.state = "idle"  # or "waiting", or "running"
        self.since_ns = 0  # when it asked for its test, or else fell idle
        self.company: Company = "beside"
        self.has_run = False
        self.booked_bytes = [0] * device_count  # for its test, with all that it holds
        self.held_bytes = [0] * device_count  # between tests, by its own account
        self.measured_bytes = [0] * device_count  # by the last reading, or what it may hold until the next

    def idle_bytes(self, place: int) -> int:
        return max(self.held_bytes[place], 0 if self.state == "running" else self.measured_bytes[place])

    def running_bytes(self, place: int) -> int:
        return max(self.booked_bytes[place], self.held_bytes[place], self.measured_bytes[place])

    def claimed_bytes(self, place: int) -> int:
        return self.running_bytes(place) if self.state == "running" else self.idle_bytes(place)


class Bookings:
    """What the ledger holds."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.members: dict[str, Member] = {}  # by slot
        self.others_bytes: dict[str, int] = {}  # by UUID: neighbours, and whatever no member accounts for
        self.freed_ns = 0  # an earlier reading may show memory that has since been given back
        self.left_ns = 0  # when the last process that had run a test was seen to be gone
        vars(self).update(stored)
        for slot, fields in stored.get("members", {}).items():
            self.members[slot] = Member("", 0)
            vars(self.members[slot]).update(fields)

    def remove(self, slot: str, now_ns: int) -> None:
        if self.members.pop(slot).has_run:
            self.left_ns = self.freed_ns = now_ns

    def take_readings(self, devices: Sequence[DeviceState]) -> None:
        for place, device in enumerate(devices):
            if device.read_ns > self.freed_ns:
                self._take_reading(place, device)

    def _take_reading(self, place: int, device: DeviceState) -> None:
        rest_bytes, unlisted = device.used_bytes, []
        for member in self.members.values():
            member.measured_bytes[place] = (device.holders or {}).get(member.identity, 0)
            rest_bytes -= member.measured_bytes[place]
            if not member.measured_bytes[place]:
                unlisted.append(member)
        least_bytes = rest_bytes - sum(member.claimed_bytes(place) for member in unlisted)
        # A test that uses less than it has booked hides as much of the others' memory.
        if any(member.claimed_bytes(place) > member.held_bytes[place] for member in unlisted):
            least_bytes = max(least_bytes, min(self.others_bytes.get(device.uuid, 0), rest_bytes))
        self.others_bytes[device.uuid] = max(0, least_bytes)

    def may_start(self, asker: Member, readings: Readings, now_ns: int) -> bool:
        others = [member for member in self.members.values() if member is not asker]
        running = [member for member in others if member.state == "running"]
        if any(member.company != "beside" for member in running):
            return False
        waiting = [member for member in others if member.state == "waiting"]
        earlier = [member for member in waiting if member.since_ns < asker.since_ns]
        if self.is_blocked(asker, readings):
            is_first = all(self.is_blocked(member, readings) for member in waiting) and not earlier
            leaving = (m for m in others if m.state == "idle" and now_ns - m.since_ns < _GIVEN_UP_ON_NS)
            may_soon_fit = asker.company == "beside" and self._awaits_reading(readings, now_ns)
            return is_first and not running and not any(leaving) and not may_soon_fit
        earlier = [member for member in earlier if not self.is_blocked(member, readings)]
        if asker.company == "alone":
            return not running and not earlier
        return self._fits(asker, [asker, *running], readings) and all(
            # Whoever asked earlier waits only for the tests that were running by then.
            member.company == "beside"
            and self._fits(
                member, [member, asker, *(m for m in running if m.since_ns > member.since_ns)], readings
            )
            for member in earlier
        )

    def is_blocked(self, member: Member, readings: Readings) -> bool:
        """Whether it has to wait for other processes to leave, and not only for their tests to end."""
        return member.company == "last" or (
            member.company == "beside" and not self._fits(member, [member], readings)
        )

    def _awaits_reading(self, readings: Readings, now_ns: int) -> bool:
        """Whether the next one may show that memory has been given back."""
        is_unread = any(0 < device.read_ns <= self.freed_ns for device in readings.devices)
        return is_unread and now_ns - self.freed_ns < _GIVEN_UP_ON_NS

    def _fits(self, asker: Member, running: Iterable[Member], readings: Readings) -> bool:
        running = set(running)
        for place, device in enumerate(readings.devices):
            if asker.booked_bytes[place] > asker.held_bytes[place]:
                taken_bytes = self.others_bytes.get(device.uuid, 0) + sum(
                    member.running_bytes(place) if member in running else member.idle_bytes(place)
                    for member in self.members.values()
                )
                if taken_bytes > device.capacity_bytes:
                    return False
        return True
