"""Keeps track of the shared fixtures that are set up, replaced and torn down during one test."""

from __future__ import annotations

from typing import Collection, Hashable, NamedTuple, Sequence

from .meter import Meter, SharedFixture, SpanUsage


class FixtureShare(NamedTuple):
    """What the shared fixtures of the running test have on one device."""

    usages: Sequence[SpanUsage] = ()
    # Live at the test's start: the requested fixtures that were set up, and instances about to be replaced.
    start_bytes: int = 0
    set_up_bytes: int = 0  # kept by the fixtures that were set up during the test
    reserved_peak_bytes: int = 0  # during the set-up of any


NO_FIXTURES = FixtureShare()


class FixtureChanges:
    """The set-ups and teardowns of shared fixtures during one test.

    A fixture's `key` identifies its definition, since several fixtures can have the same name.
    """

    def __init__(self) -> None:
        self._set_up_names_by_key: dict[Hashable, str] = {}
        self._torn_down_keys: set[Hashable] = set()
        # A parametrized fixture is torn down and set up again when its parameter changes. This is the memory
        # of the old instances that were replaced in this way.
        self._replaced_bytes: dict[Meter, int] = {}

    def add_set_up(self, key: Hashable, name: str, usages: dict[Meter, SpanUsage]) -> None:
        """Records a set-up, and adds the fixture to each meter on which it allocated."""
        self._set_up_names_by_key[key] = name
        self._torn_down_keys.discard(key)
        for meter, usage in usages.items():
            if key in meter.fixtures:
                old_instance = meter.fixtures.pop(key)
                earlier_bytes = self._replaced_bytes.get(meter, 0)
                self._replaced_bytes[meter] = earlier_bytes + old_instance.usage.kept_bytes
            if usage.has_memory:
                meter.fixtures[key] = SharedFixture(name, usage)

    def add_teardown(self, key: Hashable) -> None:
        """Records a teardown. The fixture still counts for the test, until `remove_torn_down`."""
        self._torn_down_keys.add(key)

    def remove_torn_down(self, meter: Meter) -> None:
        """Removes the fixtures that were torn down from a meter."""
        for key in self._torn_down_keys:
            meter.fixtures.pop(key, None)

    def share(self, meter: Meter, requested_names: Collection[str]) -> FixtureShare:
        """Returns what the fixtures that the test requests, or has set up, have on a meter's device."""
        if not meter.fixtures and not self._replaced_bytes:
            return NO_FIXTURES  # the fast path, which saves most tests a dozen calls
        usages = meter.fixture_usages({*requested_names, *self._set_up_names_by_key.values()})
        set_up = [meter.fixtures[key] for key in self._set_up_names_by_key if key in meter.fixtures]
        set_up_bytes = sum(fixture.usage.kept_bytes for fixture in set_up)
        already_set_up_bytes = sum(usage.kept_bytes for usage in usages) - set_up_bytes
        start_bytes = already_set_up_bytes + self._replaced_bytes.get(meter, 0)
        reserved_peak_bytes = max((usage.reserved_peak_bytes for usage in usages), default=0)
        return FixtureShare(usages, start_bytes, set_up_bytes, reserved_peak_bytes)
