"""What is expected of a collected test, from its marker or else its history."""

from __future__ import annotations

import warnings
from typing import Mapping

import pytest

from ..inprocess.ids import Namer, stable_key
from ..inprocess.sizes import size_bytes
from .feed import Expected

MARKER = "ci_gpu"


def expected_of(item: pytest.Item, namer: Namer, history: Mapping[str, Expected]) -> Expected:
    """What to expect of a test. If its marker is not understood, it gets a warning and runs alone."""
    if _will_be_skipped(item):  # it never gets a history, and the others would wait for it in every run
        return Expected((), 0)
    expected = history.get(stable_key(namer.name(item.nodeid)), Expected())
    markers = list(item.iter_markers(MARKER))
    if not markers:
        return expected
    options = {name: value for marker in reversed(markers) for name, value in marker.kwargs.items()}
    try:
        if options.keys() - {"need", "alone"} or any(marker.args for marker in markers):
            raise ValueError("it takes only need= and alone=")
        expected = expected._replace(wants_no_others=bool(options.get("alone")))
        if "need" in options:
            sizes = options["need"] if isinstance(options["need"], (list, tuple)) else [options["need"]]
            return expected._replace(needs_bytes=list(map(_need_bytes, sizes)))
    except ValueError as error:
        message = f"{item.nodeid} runs alone, since its {MARKER} marker is not understood: {error}"
        with warnings.catch_warnings():  # a suite that makes errors of warnings must still run
            warnings.simplefilter("always")
            item.warn(pytest.PytestWarning(message))
        return expected._replace(needs_bytes=None)
    return expected


def _will_be_skipped(item: pytest.Item) -> bool:
    conditions = (
        condition
        for marker in item.iter_markers("skipif")
        for condition in (*marker.args, marker.kwargs.get("condition"))
    )
    owners = (getattr(item, "cls", None), getattr(item, "function", None))
    return (
        item.get_closest_marker("skip") is not None
        or any(condition is True for condition in conditions)
        or any(getattr(owner, "__unittest_skip__", False) is True for owner in owners)
    )


def _need_bytes(size: object) -> int:
    try:
        return size_bytes(str(size))
    except ValueError as error:
        raise ValueError(f"need={size!r}: {error}") from None
