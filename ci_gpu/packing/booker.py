"""Books memory for the tests of one process, and waits until each may start."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Callable, NamedTuple, Sequence

from ..inprocess.real import calls, now_ns
from .bookings import Bookings, Member
from .feed import Expected, read_readings, with_headroom
from .ledger import Ledger
from .masks import by_place, device_order, rotated_mask, rotated_order, rotation_count

_POLL_S = 0.01
_LONG_AGO_NS = 0


class Holdings(NamedTuple):
    """What a process holds between two tests. Each size is by its own number for the device."""

    held_bytes: Sequence[int] = ()
    unasked_bytes: Sequence[int] = ()  # the part of it that the next test's need does not include
    needed_bytes: Sequence[int] | None = ()  # by the last test, if that is known
    accounted_bytes: Sequence[int] = ()  # the most that the process knows it held in that test


class Booker:
    """One process's part in the job's bookings. If those cannot be read or written, its tests take turns."""

    def __init__(self, folder: str, identity: str, *, moves_each_test: bool = False) -> None:
        """With `moves_each_test`, a test gets whichever device has room as its first. Raises OSError."""
        self.is_alone = False  # as the running test was granted
        self.started_ns = 0  # likewise
        self._folder = folder
        self._identity = identity
        self._ledger = Ledger(folder, identity)
        self._readings = read_readings(folder)
        self._device_count = len(self._readings.devices)
        self._rotation_count = rotation_count(self._readings, os.environ) if moves_each_test else 1
        self._rotation = 0
        self.order = device_order(self._readings, os.environ)  # its devices' places among the job's

    @property
    def mask(self) -> dict[str, str]:
        """The variable that gives the process or its test the devices that were booked, if one is needed."""
        return rotated_mask(self._readings, self._rotation)

    def uuid_if_not_first(self, place: int) -> str | None:
        """The UUID of the job's device at that place, unless it is the first."""
        return self._readings.devices[place].uuid if place else None

    def join(self, *, may_rotate: bool) -> None:
        """Enters the process in the bookings. One that `may_rotate` gets the least used `mask`."""
        with suppress(Exception), self._ledger.changing() as bookings:
            taken = [member.rotation for member in bookings.members.values()]
            if may_rotate:
                self._rotation = min(range(rotation_count(self._readings, os.environ)), key=taken.count)
            self._member(bookings).rotation = self._rotation

    def follow_mask(self) -> None:
        """Looks at the process's mask again, since the suite may have set one."""
        self.order = device_order(self._readings, os.environ)

    def book(
        self,
        expected: Expected,
        holdings: Holdings,
        *,
        goes_first: bool = False,
        gives_up: Callable[[], bool] = lambda: False,
    ) -> None:
        """Ends the last booking, and waits until a test may start."""
        self._ledger.end_turn()
        has_booking = True
        try:
            with self._ledger.changing() as bookings:
                member = self._end_test(bookings, holdings)
                member.state = "waiting"
                member.since_ns = _LONG_AGO_NS if goes_first else now_ns()
                has_started = self._try_to_start(bookings, expected, holdings)
            while not has_started and not gives_up():
                calls.sleep(_POLL_S)
                with self._ledger.changing() as bookings:
                    has_started = self._try_to_start(bookings, expected, holdings)
        except Exception:
            has_booking = False
            self.is_alone = True
        while not self._ledger.take_turn(is_shared=has_booking) and not gives_up():
            calls.sleep(_POLL_S)
        self.started_ns = now_ns()

    def release(self, holdings: Holdings, *, will_stay: bool = False) -> None:
        """Ends the last booking. Nobody waits for a process to leave that `will_stay`."""
        self._ledger.end_turn()
        with suppress(Exception), self._ledger.changing() as bookings:
            member = self._end_test(bookings, holdings)
            member.since_ns = _LONG_AGO_NS if will_stay else now_ns()

    def ran_concurrently(self) -> bool:
        """Whether another test has run beside the running one, or may have."""
        if self.is_alone:
            return False
        try:
            with self._ledger.changing() as bookings:
                return self._member(bookings).ran_concurrently
        except Exception:
            return True

    def _try_to_start(self, bookings: Bookings, expected: Expected, holdings: Holdings) -> bool:
        member = self._member(bookings)
        has_current_readings = self._read()
        member.is_alone = expected.runs_alone or not has_current_readings
        bookings.take_readings(self._readings.devices)
        for rotation in self._rotations_to_try(bookings, expected):
            if self._rotation_count > 1:
                self._rotation = rotation
                self.order = rotated_order(self._rotation_count, rotation)
            self._ask(member, expected, holdings)
            if bookings.may_start(member, self._readings, now_ns()):
                bookings.start(member, self._readings)
                self.is_alone = member.is_alone
                return True
        return False

    def _rotations_to_try(self, bookings: Bookings, expected: Expected) -> list[int]:
        """The emptiest device comes first."""
        if self._rotation_count == 1 or expected.needs_bytes is None:
            return [0]
        members = bookings.members.values()
        places = range(self._rotation_count)
        return sorted(places, key=lambda place: sum(member.claimed_bytes(place) for member in members))

    def _ask(self, member: Member, expected: Expected, holdings: Holdings) -> None:
        needs_bytes = self._placed(expected.needs_bytes or ())
        unasked_bytes = self._placed(holdings.unasked_bytes)
        for place, need_bytes in enumerate(needs_bytes):
            member.booked_bytes[place] = with_headroom(need_bytes) + unasked_bytes[place] if need_bytes else 0
            is_visible = self.order is None or place in self.order
            member.uses[place] = is_visible if expected.needs_bytes is None else need_bytes > 0

    def _end_test(self, bookings: Bookings, holdings: Holdings) -> Member:
        member = self._member(bookings)
        was_running = member.state == "running"
        if was_running:
            self._read()
            bookings.take_readings(self._readings.devices)
        before_bytes = [member.claimed_bytes(place) for place in range(self._device_count)]
        member.state = "idle"
        member.held_bytes = self._placed(holdings.held_bytes)
        if was_running:
            self._note_freed(bookings, member, holdings, before_bytes)
        return member

    def _note_freed(
        self, bookings: Bookings, member: Member, holdings: Holdings, before_bytes: Sequence[int]
    ) -> None:
        """Only a later reading can show whether memory outside the allocators was given back."""
        accounted_bytes = self._placed(holdings.accounted_bytes)
        if holdings.needed_bytes is None:
            needed_bytes = [device.capacity_bytes for device in self._readings.devices]
        else:
            needed_bytes = self._placed(holdings.needed_bytes)
        for place, held_bytes in enumerate(member.held_bytes):
            most_bytes = max(needed_bytes[place], member.measured_bytes[place])
            outside_bytes = max(0, most_bytes - accounted_bytes[place])
            member.measured_bytes[place] = held_bytes + outside_bytes if outside_bytes else 0
            if outside_bytes or before_bytes[place] > with_headroom(held_bytes):
                bookings.freed_ns = now_ns()

    def _read(self) -> bool:
        """Takes the newest readings, and says whether they are current."""
        readings = read_readings(self._folder)
        if not readings.devices or len(readings.devices) != self._device_count:
            return False
        self._readings = readings
        return now_ns() < readings.expires_ns

    def _member(self, bookings: Bookings) -> Member:
        if self._ledger.slot not in bookings.members:
            member = Member.new(self._identity, self._device_count)
            member.since_ns = now_ns()
            bookings.members[self._ledger.slot] = member
        return bookings.members[self._ledger.slot]

    def _placed(self, sizes_bytes: Sequence[int]) -> list[int]:
        return by_place(sizes_bytes, self.order, self._device_count)
