"""The plugin's one hook, which registers the parts that this session needs."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

from . import INBOX_VARIABLE, TORCH_PEAK_VARIABLE

# An injected and an installed copy of this package know each other by these.
_MARKER_NAME, _SELECTOR_NAME = "ci-gpu-marker", "ci-gpu-selector"
_MARKER_HELP = 'ci_gpu(need="20GiB", alone=False): what a test needs of the GPU when ci-gpu packs tests'


def pytest_sessionstart(session: Any) -> None:
    if os.environ.get("CI_GPU_PLAN_GROUP", "").strip() and not session.config.pluginmanager.has_plugin(
        _SELECTOR_NAME
    ):
        from ..inprocess.selector import Selector

        session.config.pluginmanager.register(Selector(session.config), _SELECTOR_NAME)
    with suppress(Exception):
        config, inbox = session.config, os.environ.get(INBOX_VARIABLE)
        if not inbox or config.pluginmanager.has_plugin(_MARKER_NAME) or _is_inside_a_test():
            return
        from ..packing.feed import folder_of

        config.addinivalue_line("markers", _MARKER_HELP)
        pack_folder = None if config.getoption("collectonly") else folder_of(inbox)
        register = _register_controller if config.pluginmanager.has_plugin("dsession") else _register_marker
        register(session, inbox, pack_folder)


def _register_marker(session: Any, inbox: str, pack_folder: str | None) -> None:
    from ..inprocess.counters import Counters
    from ..inprocess.ids import Namer
    from ..inprocess.marker import Marker, SkippedFileMarker
    from ..inprocess.sender import Sender

    is_turned_off = os.environ.get(TORCH_PEAK_VARIABLE, "").strip().lower() in (
        "0",
        "false",
        "no",
        "off",
        "n",
    )
    plugins, sender = session.config.pluginmanager, Sender(inbox)
    marker = Marker(sender, Namer(), Counters(resets_peaks=not is_turned_off))
    plugins.register(marker, _MARKER_NAME)
    if getattr(session.config, "workerinput", {}).get("workerid", "gw0") == "gw0":  # all collect the same
        plugins.register(SkippedFileMarker(sender, marker.namer))
    if pack_folder:
        from ..packing.packer import Packer

        plugins.register(Packer(session, pack_folder, marker, sender.identity() or ""))


def _register_controller(session: Any, inbox: str, pack_folder: str | None) -> None:
    from ..inprocess.ids import Namer
    from ..inprocess.marker import CrashMarker
    from ..inprocess.sender import Sender

    config = session.config
    if config.getoption("dist") != "each":  # there, an id does not say which worker is meant
        config.pluginmanager.register(CrashMarker(Sender(inbox), Namer()), _MARKER_NAME)
    if pack_folder:
        from ..packing.controller import Controller, can_schedule

        if can_schedule(config):
            config.pluginmanager.register(Controller(session, pack_folder, Sender(inbox)))


def _is_inside_a_test() -> bool:
    """A session that a test runs in its own process is a part of that test."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "pytest_runtest_protocol":
        frame = frame.f_back
    return frame is not None
