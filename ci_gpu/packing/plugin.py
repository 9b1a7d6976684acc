"""Adds packing to a pytest session."""

from __future__ import annotations

from contextlib import suppress

import pytest

from ..inprocess.marker import Marker
from ..inprocess.sender import Sender
from .ledger import folder_to_join

_MARKER_HELP = 'ci_gpu(need="20GiB", alone=False): what a test needs of the GPU when ci-gpu packs tests'


def prepare(config: pytest.Config, inbox: str) -> str | None:
    """Declares the `ci_gpu` marker. Returns packing's folder, or None if this session does not pack."""
    config.addinivalue_line("markers", _MARKER_HELP)
    return None if config.getoption("collectonly") else folder_to_join(inbox)


def register(config: pytest.Config, folder: str, sender: Sender, marker: Marker | None) -> None:
    """Registers the plugins of a session that packs. xdist's controller has no `marker`."""
    if marker is not None:
        from .packer import Packer

        identity = sender.identity() or ""
        config.pluginmanager.register(Packer(config, folder, marker, identity))
        return
    from .controller import Controller, can_schedule

    with suppress(OSError):
        sender.send("workers_start", "", None)  # a packed run's time is counted from here
    if can_schedule(config):
        config.pluginmanager.register(Controller(config, folder))
