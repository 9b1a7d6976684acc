"""One process's part in the job's bookings."""

from __future__ import annotations

import os
from typing import Callable, NamedTuple, Sequence

from ..inprocess.real import calls, now_ns
from .bookings import Bookings, Company, Member
from .feed import read_readings, with_headroom
from .ledger import Ledger
from .masks import by_place, device_order, rotated_mask, rotated_order, rotation_count

_POLL_S = 0.01


class Holdings(NamedTuple):
    """What a process has between two tests. Each size is by its own number for the device."""

    held_bytes: Sequence[int] = ()
    unasked_bytes: Sequence[int] = ()  # the part of it that the next test's need does not include
    needed_bytes: Sequence[int] | None = ()  # by the last test, if that is known
    accounted_bytes: Sequence[int] = ()  # the most that the process knows it held in that test


class Booker:
    """Its methods raise OSError if the ledger is gone."""

    def __init__(self, folder: str, identity: str) -> None:
        self._folder, self._identity, self._ledger = folder, identity, Ledger(folder)
        self.readings = read_readings(folder)
        self.company: Company = "beside"  # as it was granted
        self.started_ns = 0
        self._order: list[int] | None = None
        self._device_count = len(self.readings.devices)

    @property
    def first_uuid(self) -> str | None:
        """Of the process's first device, if that is not the job's first."""
        return self.readings.devices[self._order[0]].uuid if self._order and self._order[0] else None

    def packing(self, *, is_again: bool) -> str:
        """How the booked test runs, as its mark has it."""
        return "again" if is_again else "beside" if self.company == "beside" else "alone"

    def join(self, *, may_rotate: bool) -> dict[str, str]:
        """Returns the mask that spreads it over the devices, if it is to set one."""
        with self._ledger.changing() as bookings:
            taken = [member.rotation for member in bookings.members.values()]
            count = rotation_count(self.readings, os.environ) if may_rotate else 1
            member = self._member(bookings)
            member.rotation = min(range(count), key=taken.count)
        return rotated_mask(self.readings, member.rotation)

    def book(
        self,
        needs_bytes: Sequence[int],
        company: Company,
        holdings: Holdings,
        *,
        may_rotate: bool = False,
        gives_up: Callable[[], bool] = bool,
    ) -> dict[str, str]:
        """Ends the last booking, and waits for this one. Returns the mask for it, if it `may_rotate`."""
        if not self.started_ns:  # by now a conftest.py has set any mask of its own
            self._order = device_order(self.readings, os.environ)
        rotations = range(rotation_count(self.readings, os.environ) if may_rotate else 1)
        asked_ns = 0
        while not gives_up():
            is_current = self._read()
            with self._ledger.changing() as bookings:
                member = self._member(bookings)
                if not asked_ns:
                    bookings.take_readings(self.readings.devices)
                    self._end(bookings, member, holdings)
                    asked_ns = now_ns()
                member.state, member.since_ns = "waiting", asked_ns
                member.company = "alone" if company == "beside" and not is_current else company
                bookings.take_readings(self.readings.devices)
                for rotation in self._emptiest_first(rotations, bookings):
                    self._order = rotated_order(len(rotations), rotation) if rotations[1:] else self._order
                    member.booked_bytes = self._booking(needs_bytes, holdings)
                    if bookings.may_start(member, self.readings, now_ns()):
                        if bookings.is_blocked(member, self.readings):
                            member.company = "last"
                        member.state, member.has_run = "running", True
                        self.company, self.started_ns = member.company, now_ns()
                        return rotated_mask(self.readings, rotation)
            calls.sleep(_POLL_S)
        return {}

    def release(self, holdings: Holdings, *, will_stay: bool) -> None:
        """After its last test. Nobody waits for a process to leave that `will_stay`."""
        with self._ledger.changing() as bookings:
            member = self._member(bookings)
            self._end(bookings, member, holdings)
            if will_stay:
                member.since_ns = 0

    def has_had_company(self) -> bool:
        """Whether another process of the job may have been in the running test's way."""
        with self._ledger.changing() as bookings:
            member = self._member(bookings)
            others = (other for other in bookings.members.values() if other is not member)
            return bookings.left_ns > self.started_ns or any(other.has_run for other in others)

    def _read(self) -> bool:
        """Without current readings, tests take turns."""
        readings = read_readings(self._folder)
        if len(readings.devices) != self._device_count or not readings.devices:
            return False
        self.readings = readings
        return now_ns() < readings.expires_ns

    def _member(self, bookings: Bookings) -> Member:
        if self._ledger.slot not in bookings.members:
            member = bookings.members[self._ledger.slot] = Member(self._identity, self._device_count)
            member.since_ns = now_ns()
        return bookings.members[self._ledger.slot]

    def _end(self, bookings: Bookings, member: Member, holdings: Holdings) -> None:
        if member.state != "running":
            member.state, member.held_bytes = "idle", self._placed(holdings.held_bytes)
            return
        before_bytes = list(map(member.claimed_bytes, range(self._device_count)))
        member.state, member.since_ns, member.held_bytes = "idle", now_ns(), self._placed(holdings.held_bytes)
        accounted_bytes, needed_bytes = self._placed(holdings.accounted_bytes), holdings.needed_bytes
        most_bytes = [device.capacity_bytes for device in self.readings.devices]
        for place, size_bytes in enumerate(
            most_bytes if needed_bytes is None else self._placed(needed_bytes)
        ):
            # Only a reading can show whether memory outside the allocators was given back.
            outside_bytes = max(0, max(size_bytes, member.measured_bytes[place]) - accounted_bytes[place])
            member.measured_bytes[place] = outside_bytes and member.held_bytes[place] + outside_bytes
            if outside_bytes or before_bytes[place] > with_headroom(member.held_bytes[place]):
                bookings.freed_ns = member.since_ns

    def _booking(self, needs_bytes: Sequence[int], holdings: Holdings) -> list[int]:
        pairs = zip(self._placed(needs_bytes), self._placed(holdings.unasked_bytes))
        return [
            need_bytes and with_headroom(need_bytes) + unasked_bytes for need_bytes, unasked_bytes in pairs
        ]

    def _placed(self, sizes_bytes: Sequence[int]) -> list[int]:
        return by_place(sizes_bytes, self._order, self._device_count)

    def _emptiest_first(self, rotations: range, bookings: Bookings) -> Sequence[int]:
        members = bookings.members.values()
        if not rotations[1:]:
            return rotations
        return sorted(rotations, key=lambda place: sum(member.claimed_bytes(place) for member in members))
