"""Launches probe processes. It imports little, so that a sidecar can launch them before it has loaded."""

import contextlib
import os
from collections.abc import Mapping

from ci_gpu.ci.tokens import without_tokens
from ci_gpu.devices.vendors import find_sources
from ci_gpu.sampler.heartbeat import Heartbeat
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.spawn import spawn_module


class LaunchedProbe:
    """A new probe process, and the sidecar's ends of its pipes.

    It touches no driver until it is sent a plan, and it exits when the sidecar does.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        """Starts the process, or raises OSError."""
        descriptors: list[int] = []  # Every descriptor opened so far, to close if a later step fails.

        def pipe() -> tuple[int, int]:
            ends = os.pipe()
            descriptors.extend(ends)
            return ends

        try:
            probes_commands, self.commands = pipe()
            self.messages, probes_messages = pipe()
            probes_lifeline, self.lifeline = pipe()
            page = Heartbeat.create()
            descriptors.append(page)
            self.heartbeat = Heartbeat(page)
            os.set_blocking(self.commands, False)
            passed = [probes_commands, probes_messages, page, probes_lifeline]
            self.pid = spawn_module("ci_gpu.sampler.probe.main", environ, passed)
        except OSError:
            close_all(descriptors)
            raise
        close_all(passed)


class HeadStart:
    """Finds the vendors to sample, and launches the first probe of each.

    A sidecar makes one before its other imports, so that the probes load while it does.
    """

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        self.sources_by_vendor = find_sources(settings.sources, environ, settings.sysroot)
        self.probes: dict[str, LaunchedProbe] = {}  # by vendor
        with contextlib.suppress(OSError):  # The supervisor tries again, and reports the error.
            for vendor in self.sources_by_vendor:
                self.probes[vendor] = LaunchedProbe(without_tokens(environ))


def close_all(descriptors: list[int]) -> None:
    """Closes each descriptor."""
    for descriptor in descriptors:
        os.close(descriptor)
