"""The plugin's one hook, which registers the parts that this session needs."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING

from ..inprocess.constants import (
    GROUP_VARIABLE,
    INBOX_VARIABLE,
    NO_TESTS_VARIABLE,
)

if TYPE_CHECKING:  # ci-gpu itself imports this package, and may have no pytest
    import pytest

# A job may have both an injected and an installed copy of this package. Both copies register their plugins
# under these names, so the second copy can see that it has nothing to do.
_MARKER_NAME = "ci-gpu-marker"
_SELECTOR_NAME = "ci-gpu-selector"


def pytest_sessionstart(session: pytest.Session) -> None:
    """Registers whichever plugins are wanted: to select a plan's group, to mark tests and to pack them."""
    config = session.config
    if os.environ.get(GROUP_VARIABLE, "").strip():
        _register_selector(config)
    inbox = os.environ.get(INBOX_VARIABLE)
    if not inbox or os.environ.get(NO_TESTS_VARIABLE):
        return
    with suppress(Exception):  # a fault in measuring must not fail the job
        _hold_stack_file(config)
        if config.pluginmanager.has_plugin(_MARKER_NAME) or _is_inside_a_test():
            return
        _register_marks_and_packing(config, inbox)


def _hold_stack_file(config: pytest.Config) -> None:
    """Lets pytest give its stacks from inside C code, if it holds a descriptor for that purpose itself."""
    from ..inprocess import stack_file

    if config.pluginmanager.has_plugin("faulthandler"):
        stack_file.hold_for_session()
        config.add_cleanup(stack_file.release_for_session)


def _register_selector(config: pytest.Config) -> None:
    from ..inprocess.selector import Selector

    if not config.pluginmanager.has_plugin(_SELECTOR_NAME):
        config.pluginmanager.register(Selector(config), _SELECTOR_NAME)


def _register_marks_and_packing(config: pytest.Config, inbox: str) -> None:
    from ..inprocess.counters import CounterTracker
    from ..inprocess.ids import Namer
    from ..inprocess.marker import CrashMarker, Marker, SkippedFileMarker
    from ..inprocess.progress import ProgressMarker
    from ..inprocess.recorder import may_reset_peaks
    from ..inprocess.sender import Sender
    from ..packing import plugin as packing

    pack_folder = packing.prepare(config, inbox)
    plugins = config.pluginmanager
    sender = Sender(inbox)
    if plugins.has_plugin("dsession"):  # xdist's controller
        # With `--dist each`, every worker runs every test, so an id does not identify the crashed test.
        if config.getoption("dist") != "each":
            plugins.register(CrashMarker(sender, Namer()), _MARKER_NAME)
        if pack_folder:
            packing.register(config, pack_folder, sender, None)
        return
    marker = Marker(sender, Namer(), CounterTracker(resets_peaks=may_reset_peaks()))
    plugins.register(marker, _MARKER_NAME)
    plugins.register(ProgressMarker(sender))
    # All workers collect the same files, so only the first worker reports skipped files.
    if getattr(config, "workerinput", {}).get("workerid", "gw0") == "gw0":
        plugins.register(SkippedFileMarker(sender, marker.namer))
    if pack_folder:
        packing.register(config, pack_folder, sender, marker)


def _is_inside_a_test() -> bool:
    """Whether a test has started this pytest session in-process, making the session part of that test."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name in ("pytest_runtest_protocol", "_callTestMethod"):  # pytest's and unittest's
            return True
        frame = frame.f_back
    return False
