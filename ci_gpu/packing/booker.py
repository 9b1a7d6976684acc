"""Books memory for the tests of one process, and waits until each may start."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Callable, NamedTuple, Sequence

from ..inprocess.mailbox import now_ns
from ..inprocess.real import calls
from .bookings import Bookings, LedgerMember
from .feed import ExpectedUsage, read_readings, with_headroom
from .ledger import Ledger
from .masks import by_position, device_order, rotated_mask, rotated_order, rotation_count

_POLL_S = 0.01
_LONG_AGO_NS = 0  # as a `since_ns`, it puts a waiting member first, and stops others waiting for an idle one


class HeldMemory(NamedTuple):
    """The GPU memory that a process holds between two tests. Each sequence is indexed by device ordinal."""

    held_bytes: Sequence[int] = ()  # everything that the process holds, including its contexts
    unrelated_bytes: Sequence[int] = ()  # the part of `held_bytes` that the next test's need does not include
    last_need_bytes: Sequence[int] | None = ()  # what the last test was expected to need; None if unknown
    last_peak_bytes: Sequence[int] = ()  # the process's own account of its peak during the last test


class Booker:
    """Books memory for one process's tests. If the ledger cannot be read or written, tests run serially.

    Attributes:
        is_alone: Whether the most recently booked test runs with no other test in parallel.
        started_ns: When that test was allowed to start.
        order: The position of each of the process's devices, indexed by ordinal. None if the process's mask
            cannot be interpreted.
    """

    def __init__(self, folder: str, identity: str, *, rotates_per_test: bool = False) -> None:
        """Opens the ledger, and raises OSError if that fails.

        With `rotates_per_test`, the devices are reordered for each test, so that a device with room comes
        first.
        """
        self._folder = folder
        self._identity = identity
        self._ledger = Ledger(folder, identity)
        self._readings = read_readings(folder)
        self._device_count = len(self._readings.devices)
        self._rotation_count = rotation_count(self._readings, os.environ) if rotates_per_test else 1
        self._rotation = 0
        self.is_alone = False
        self.started_ns = 0
        self.order = device_order(self._readings, os.environ)

    @property
    def mask(self) -> dict[str, str]:
        """The environment variable that selects the booked devices. Empty if the job's own mask does that."""
        return rotated_mask(self._readings, self._rotation)

    @property
    def first_device_position(self) -> int:
        """The position of the process's first device among the job's devices, or 0 if that is unknown."""
        return self.order[0] if self.order else 0

    def uuid_if_not_first(self, position: int) -> str | None:
        """The UUID of the job's device at that position, or None for the job's first device."""
        return self._readings.devices[position].uuid if position else None

    def join(self, *, may_rotate: bool) -> None:
        """Adds the process to the ledger. With `may_rotate`, it gets the least used order of the devices."""
        with suppress(Exception), self._ledger.changing() as bookings:
            rotations_in_use = [member.rotation for member in bookings.members.values()]
            if may_rotate:
                self._rotation = min(
                    range(rotation_count(self._readings, os.environ)), key=rotations_in_use.count
                )
            self._own_member(bookings).rotation = self._rotation

    def follow_mask(self) -> None:
        """Reads the process's mask again, since the test suite may have changed it."""
        self.order = device_order(self._readings, os.environ)

    def book(
        self,
        expected: ExpectedUsage,
        held: HeldMemory,
        *,
        has_priority: bool = False,
        should_give_up: Callable[[], bool] = lambda: False,
    ) -> None:
        """Ends the previous booking, and waits until the next test may start.

        With `has_priority`, the test goes to the front of the queue. The wait also ends once `should_give_up`
        returns true.
        """
        self._ledger.end_turn()
        has_booking = True
        try:
            with self._ledger.changing() as bookings:
                member = self._end_booking(bookings, held)
                member.state = "waiting"
                member.since_ns = _LONG_AGO_NS if has_priority else now_ns()
                has_started = self._try_to_start(bookings, expected, held)
            while not has_started and not should_give_up():
                calls.sleep(_POLL_S)
                with self._ledger.changing() as bookings:
                    has_started = self._try_to_start(bookings, expected, held)
        except Exception:  # the ledger is lost or damaged
            has_booking = False
            self.is_alone = True
        while not self._ledger.take_turn(is_shared=has_booking) and not should_give_up():
            calls.sleep(_POLL_S)
        self.started_ns = now_ns()

    def release(self, held: HeldMemory, *, will_stay: bool = False) -> None:
        """Ends the current booking.

        Pass `will_stay` if the process is not about to exit, so that no test waits for its memory to be
        freed.
        """
        self._ledger.end_turn()
        with suppress(Exception), self._ledger.changing() as bookings:
            member = self._end_booking(bookings, held)
            member.since_ns = _LONG_AGO_NS if will_stay else now_ns()

    def ran_concurrently(self) -> bool:
        """Whether another test has run in parallel with the running test. True if that is unknown."""
        if self.is_alone:
            return False
        try:
            with self._ledger.changing() as bookings:
                return self._own_member(bookings).ran_concurrently
        except Exception:
            return True

    def _try_to_start(self, bookings: Bookings, expected: ExpectedUsage, held: HeldMemory) -> bool:
        """Books the test if it may start now. Returns whether it was booked."""
        member = self._own_member(bookings)
        has_current_readings = self._refresh_readings()
        member.is_alone = expected.runs_alone or not has_current_readings
        bookings.apply_readings(self._readings.devices)
        for rotation in self._rotations_to_try(bookings, expected):
            if self._rotation_count > 1:
                self._rotation = rotation
                self.order = rotated_order(self._rotation_count, rotation)
            self._write_request(member, expected, held)
            if bookings.may_start(member, self._readings, now_ns()):
                bookings.start(member, self._readings)
                self.is_alone = member.is_alone
                return True
        return False

    def _rotations_to_try(self, bookings: Bookings, expected: ExpectedUsage) -> list[int]:
        """The positions of the devices that could be the test's first device, emptiest first."""
        if self._rotation_count == 1 or expected.needs_bytes is None:
            return [0]
        return sorted(range(self._rotation_count), key=bookings.claimed_bytes)

    def _write_request(self, member: LedgerMember, expected: ExpectedUsage, held: HeldMemory) -> None:
        """Records in the process's ledger entry what its next test needs on each device."""
        # A test of unknown need runs alone, and may use any device that it can see.
        if expected.needs_bytes is None:
            positions = range(self._device_count)
            visible = positions if self.order is None else self.order
            member.booked_bytes = [0] * self._device_count
            member.uses = [position in visible for position in positions]
            return
        unrelated_bytes = self._by_position(held.unrelated_bytes)
        for position, need_bytes in enumerate(self._by_position(expected.needs_bytes)):
            booked_bytes = with_headroom(need_bytes) + unrelated_bytes[position]
            member.booked_bytes[position] = booked_bytes if need_bytes else 0
            member.uses[position] = need_bytes > 0

    def _end_booking(self, bookings: Bookings, held: HeldMemory) -> LedgerMember:
        """Marks the process as idle, records what it still holds, and returns its ledger entry."""
        member = self._own_member(bookings)
        was_running = member.state == "running"
        if was_running:
            self._refresh_readings()
            bookings.apply_readings(self._readings.devices)
        before_bytes = [member.claimed_bytes(position) for position in range(self._device_count)]
        member.state = "idle"
        member.held_bytes = self._by_position(held.held_bytes)
        if was_running:
            self._note_freed_memory(bookings, member, held, before_bytes)
        return member

    def _note_freed_memory(
        self, bookings: Bookings, member: LedgerMember, held: HeldMemory, before_bytes: Sequence[int]
    ) -> None:
        """Marks all earlier readings as outdated if the test that has just ended may have freed memory.

        Any memory that the test used outside the allocators counts as still held, until a later reading shows
        that it was freed. `before_bytes` is what the process claimed on each device while the test ran.
        """
        known_peak_bytes = self._by_position(held.last_peak_bytes)
        if held.last_need_bytes is None:
            need_bytes = [device.capacity_bytes for device in self._readings.devices]
        else:
            need_bytes = self._by_position(held.last_need_bytes)
        for position, held_bytes in enumerate(member.held_bytes):
            peak_bytes = max(need_bytes[position], member.measured_bytes[position])
            outside_bytes = max(0, peak_bytes - known_peak_bytes[position])
            member.measured_bytes[position] = held_bytes + outside_bytes if outside_bytes else 0
            if outside_bytes or before_bytes[position] > with_headroom(held_bytes):
                bookings.freed_ns = now_ns()

    def _refresh_readings(self) -> bool:
        """Loads the newest readings. Returns False if they are missing or have expired."""
        readings = read_readings(self._folder)
        if not readings.devices or len(readings.devices) != self._device_count:
            return False
        self._readings = readings
        return now_ns() < readings.expires_ns

    def _own_member(self, bookings: Bookings) -> LedgerMember:
        """Returns this process's ledger entry, and creates the entry if necessary."""
        if self._ledger.slot not in bookings.members:
            member = LedgerMember.new(self._identity, self._device_count)
            member.since_ns = now_ns()
            bookings.members[self._ledger.slot] = member
        return bookings.members[self._ledger.slot]

    def _by_position(self, sizes_bytes: Sequence[int]) -> list[int]:
        return by_position(sizes_bytes, self.order, self._device_count)
