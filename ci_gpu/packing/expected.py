"""Determines a collected test's expected memory and duration, from its marker or else from its history."""

from __future__ import annotations

import warnings
from typing import Mapping, Sequence

import pytest

from ..inprocess.ids import Namer, stable_key
from ..inprocess.sizes import size_bytes
from .feed import ExpectedUsage

MARKER = "ci_gpu"


def expected_usage(item: pytest.Item, namer: Namer, history: Mapping[str, ExpectedUsage]) -> ExpectedUsage:
    """Returns a test's expected usage. A test with an invalid marker gets a warning and runs alone."""
    # A skipped test never gets a history. Book nothing for it, or it would run alone in every run.
    if _will_be_skipped(item):
        return ExpectedUsage(needs_bytes=(), duration_s=0)
    expected = history.get(stable_key(namer.name(item.nodeid)), ExpectedUsage())
    markers = list(item.iter_markers(MARKER))
    if not markers:
        return expected
    try:
        options = _marker_options(markers)
        expected = expected._replace(is_marked_alone=bool(options.get("alone")))
        if "need" in options:
            return expected._replace(needs_bytes=_needs_bytes(options["need"]))
    except ValueError as error:
        _warn(item, f"{item.nodeid} runs alone, since its {MARKER} marker is not understood: {error}")
        return expected._replace(needs_bytes=None)
    return expected


def _marker_options(markers: Sequence[pytest.Mark]) -> dict[str, object]:
    """Merges the markers' keyword arguments; the marker nearest to the test wins.

    Raises ValueError if an argument is not supported.
    """
    options: dict[str, object] = {}
    for marker in reversed(markers):
        if marker.args or marker.kwargs.keys() - {"need", "alone"}:
            raise ValueError("it takes only need= and alone=")
        options.update(marker.kwargs)
    return options


def _needs_bytes(need: object) -> list[int]:
    """Parses a marker's `need`: one size, or a size for each device. Raises ValueError if it is invalid."""
    sizes = need if isinstance(need, (list, tuple)) else [need]
    needs_bytes = []
    for size in sizes:
        try:
            needs_bytes.append(size_bytes(str(size)))
        except ValueError as error:
            raise ValueError(f"need={size!r}: {error}") from None
    return needs_bytes


def _warn(item: pytest.Item, message: str) -> None:
    with warnings.catch_warnings():  # Override the suite's filters, which may turn the warning into an error.
        warnings.simplefilter("always")
        item.warn(pytest.PytestWarning(message))


def _will_be_skipped(item: pytest.Item) -> bool:
    """Whether a pytest marker or a unittest decorator is certain to skip the test."""
    if item.get_closest_marker("skip") is not None:
        return True
    for marker in item.iter_markers("skipif"):
        conditions = (*marker.args, marker.kwargs.get("condition"))
        if any(condition is True for condition in conditions):
            return True
    owners = (getattr(item, "cls", None), getattr(item, "function", None))
    return any(getattr(owner, "__unittest_skip__", False) is True for owner in owners)
