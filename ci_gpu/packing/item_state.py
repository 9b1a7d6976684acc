"""Resets pytest's private state for a test, so that the test can run again in the same process."""

from __future__ import annotations

import sys
from contextlib import contextmanager, suppress
from typing import Iterator

import pytest


class ItemSnapshot:
    """A copy of the parts of a pytest item that running its test changes."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._properties = list(item.user_properties)
        self._doctest = getattr(item, "dtest", None)
        self._doctest_globals = dict(self._doctest.globs) if self._doctest else {}

    def restore(self) -> None:
        """Puts the item back as it was, as if its test had not run."""
        item = self._item
        item.user_properties[:] = self._properties
        item._report_sections.clear()
        # Make pytest create a new instance of the test's class.
        if isinstance(item, pytest.Function) and item.cls is not None:
            vars(item).pop("_instance", None)
            item._obj = None
        if self._doctest:
            self._doctest.globs.update(self._doctest_globals)
        _forget_failed_subtests(item)


@contextmanager
def shared_fixtures_kept(item: pytest.Item) -> Iterator[None]:
    """Hides the test's class, module and session from pytest, so that a teardown leaves them set up."""
    stack = item.session._setupstate.stack
    shared = {node: stack.pop(node) for node in list(stack) if node is not item}
    try:
        yield
    finally:
        for node, finalizers in shared.items():
            stack.setdefault(node, finalizers)


def _forget_failed_subtests(item: pytest.Item) -> None:
    """Resets pytest 9's count of the test's failed subtests, which would fail the second attempt too.

    The count is kept by `nodeid`, and from pytest 9.2 by `id`.
    """
    with suppress(KeyError):
        counts = item.config.stash[sys.modules["_pytest.subtests"].failed_subtests_key]
        counts.pop(item.nodeid, None)
        counts.pop(getattr(item, "id", None), None)
