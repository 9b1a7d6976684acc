"""Finds the fixtures that a worker sets up for a run of tests, and tears down once it goes on to others.

They matter to packing in two ways. A worker that came back to those tests would set the fixtures up again.
And two workers whose fixtures hold memory can leave each other's next tests no room.
"""

from __future__ import annotations

from itertools import zip_longest
from typing import Mapping, NamedTuple, Sequence

import pytest

from .feed import CONTEXT_BYTES, ExpectedUsage

_NODE_TYPES: dict[str, type[pytest.Collector]] = {  # by a fixture's scope
    "session": pytest.Session,
    "package": pytest.Package,
    "module": pytest.Module,
    "class": pytest.Class,
}
_LITTLE_BYTES = 2 * CONTEXT_BYTES  # the fixtures of a test that needs no more hold too little to matter


class FixtureSetUp(NamedTuple):
    """One set-up of a fixture that outlasts a test."""

    node_id: str  # of the class, module or package that shares it; empty for the session
    name: str
    parameter_index: int | None


def scopes_of(item: pytest.Item) -> tuple[str, ...]:
    """Names each package, module, class and parameter whose fixtures a test uses, from the widest on."""
    scopes = []
    for fixture in _shared_fixtures(item):
        if fixture.node_id:
            path = fixture.node_id.partition("::")[0]  # a class is always within its module
            scopes += [path, fixture.node_id]
        if fixture.parameter_index is not None:
            scopes.append(f"{fixture.name}[{fixture.parameter_index}]")
    return tuple(dict.fromkeys(scopes))


def set_up_needs(
    items: Sequence[pytest.Item], expected: Mapping[pytest.Item, ExpectedUsage]
) -> dict[pytest.Item, Sequence[int]]:
    """Says what to book for each test that sets a shared fixture up, where these tests run in this order.

    That is the largest need among the fixture's tests. So the last worker to set a fixture up always has room
    to finish with it, beside what the others' fixtures hold.
    """
    users: dict[FixtureSetUp, list[pytest.Item]] = {}
    for item in items:
        if expected[item].needs_bytes:
            for fixture in _shared_fixtures(item):
                users.setdefault(fixture, []).append(item)
    needs: dict[pytest.Item, Sequence[int]] = {}
    for first, *others in users.values():
        own_bytes = expected[first].largest_need_bytes
        if own_bytes is None or own_bytes <= _LITTLE_BYTES:
            continue
        all_needs = [needs.get(first), *(expected[item].needs_bytes for item in (first, *others))]
        needs[first] = list(map(max, zip_longest(*filter(None, all_needs), fillvalue=0)))
    return needs


def _shared_fixtures(item: pytest.Item) -> list[FixtureSetUp]:
    """The test's fixtures from the widest on, without those that every test of the session shares alike."""
    if not isinstance(item, pytest.Function):
        return []
    parameter_indexes = item.callspec.indices if hasattr(item, "callspec") else {}
    fixtures: list[FixtureSetUp] = []
    for name in item.fixturenames:  # pytest has sorted them by scope
        definitions = item._fixtureinfo.name2fixturedefs.get(name)
        node_type = _NODE_TYPES.get(definitions[-1].scope) if definitions else None
        node = item.getparent(node_type) if node_type else None
        if node is None:
            continue
        parameter_index = parameter_indexes.get(name)
        if node is not item.session:
            fixtures.append(FixtureSetUp(node.nodeid, name, parameter_index))
        elif parameter_index is not None:
            fixtures.append(FixtureSetUp("", name, parameter_index))
    return fixtures
