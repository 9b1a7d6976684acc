"""Finds the shared fixtures that a worker sets up for a series of tests, and tears down when it moves on.

These fixtures matter to packing in two ways. A worker that returned to the same tests later would have to set
the fixtures up again. And the fixtures of two workers can hold so much memory that neither worker's next test
fits.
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
# If a test needs no more than this, its fixtures hold too little memory to matter.
_SMALL_NEED_BYTES = 2 * CONTEXT_BYTES


class FixtureSetUp(NamedTuple):
    """One set-up of a fixture that outlasts a test."""

    node_id: str  # the class, module or package that shares the fixture; empty for the session
    name: str
    parameter_index: int | None


def fixture_scopes(item: pytest.Item) -> tuple[str, ...]:
    """Names each package, module, class and parameter whose shared fixtures a test uses, widest first."""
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
    """Returns the need to book for each test that sets up a shared fixture, if `items` run in order.

    That need is the largest need of any test that uses the fixture. So the worker that set up a fixture most
    recently always has room to finish the fixture's tests, whatever other workers' fixtures hold.
    """
    tests_by_fixture: dict[FixtureSetUp, list[pytest.Item]] = {}
    for item in items:
        if expected[item].needs_bytes:
            for fixture in _shared_fixtures(item):
                tests_by_fixture.setdefault(fixture, []).append(item)
    needs: dict[pytest.Item, Sequence[int]] = {}
    for first, *others in tests_by_fixture.values():
        own_bytes = expected[first].largest_need_bytes
        if own_bytes is None or own_bytes <= _SMALL_NEED_BYTES:
            continue
        all_needs = [needs.get(first), *(expected[item].needs_bytes for item in (first, *others))]
        needs[first] = list(map(max, zip_longest(*filter(None, all_needs), fillvalue=0)))
    return needs


def _shared_fixtures(item: pytest.Item) -> list[FixtureSetUp]:
    """Lists the test's shared fixtures, widest scope first. It omits unparametrized session fixtures."""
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
