"""Finds what is expected of a collected test, from its marker or else its history."""

from __future__ import annotations

import warnings
from typing import Mapping, Sequence

import pytest

from ..inprocess.ids import Namer, stable_key
from ..inprocess.sizes import size_bytes
from .feed import ExpectedUsage

MARKER = "ci_gpu"


def expected_of(item: pytest.Item, namer: Namer, history: Mapping[str, ExpectedUsage]) -> ExpectedUsage:
    """Says what to expect of a test. If its marker is not understood, it gets a warning and runs alone."""
    if _will_be_skipped(item):  # it never gets a history, and the others would wait for it in every run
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
    """Joins the markers' keyword arguments, so that the nearest to the test wins. Raises ValueError."""
    options: dict[str, object] = {}
    for marker in reversed(markers):
        if marker.args or marker.kwargs.keys() - {"need", "alone"}:
            raise ValueError("it takes only need= and alone=")
        options.update(marker.kwargs)
    return options


def _needs_bytes(need: object) -> list[int]:
    """Reads a marker's `need`, which is one size or a size for each device. Raises ValueError."""
    sizes = need if isinstance(need, (list, tuple)) else [need]
    needs_bytes = []
    for size in sizes:
        try:
            needs_bytes.append(size_bytes(str(size)))
        except ValueError as error:
            raise ValueError(f"need={size!r}: {error}") from None
    return needs_bytes


def _warn(item: pytest.Item, message: str) -> None:
    with warnings.catch_warnings():  # a suite that makes errors of warnings must still run
        warnings.simplefilter("always")
        item.warn(pytest.PytestWarning(message))


def _will_be_skipped(item: pytest.Item) -> bool:
    """Whether a marker of pytest's, or a decorator of unittest's, is sure to skip the test."""
    if item.get_closest_marker("skip") is not None:
        return True
    for marker in item.iter_markers("skipif"):
        conditions = (*marker.args, marker.kwargs.get("condition"))
        if any(condition is True for condition in conditions):
            return True
    owners = (getattr(item, "cls", None), getattr(item, "function", None))
    return any(getattr(owner, "__unittest_skip__", False) is True for owner in owners)
