"""The probe process: the only place where a vendor's code runs."""

import contextlib
import fcntl
import importlib
import os
import resource
import signal
import time
from collections.abc import Callable, Mapping, Sequence

from ci_gpu.devices.common.lock_budget import LockBudget
from ci_gpu.devices.common.scope import narrow, unmatched_places
from ci_gpu.devices.common.stand_by import StandBy, make_stand_bys
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Absent, DevicesChanged, Source, SourceError
from ci_gpu.model.devices import Device, is_mask
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.heartbeat import Heartbeat
from ci_gpu.sampler.probe.channel import ProbeChannel
from ci_gpu.sampler.probe.mask_watch import MaskWatch, outside_devices
from ci_gpu.sampler.probe.ownership import Ownership
from ci_gpu.sampler.probe.poller import Poller
from ci_gpu.sampler.protocol import Attempt, Opened, ProbePlan, ProbeWarning, Reopening, SourceFailed
from ci_gpu.system.spawn import FIRST_PASSED_DESCRIPTOR, MessageReader

# The descriptors that `ProbeProcess` passes.
_COMMANDS = FIRST_PASSED_DESCRIPTOR
_MESSAGES = FIRST_PASSED_DESCRIPTOR + 1
_HEARTBEAT = FIRST_PASSED_DESCRIPTOR + 2
_LIFELINE = FIRST_PASSED_DESCRIPTOR + 3  # A pipe that is never written to, and closes when the sidecar exits.

_MAX_PROBLEM_CHARACTERS = 500

_SourceFactories = Mapping[str, Callable[[Host], Source]]  # by name, the best first


class Probe:
    """Opens and polls the first of a vendor's sources that works, and reopens it when the devices change."""

    def __init__(self, plan: ProbePlan, environ: Mapping[str, str], channel: ProbeChannel) -> None:
        self._plan = plan
        self._channel = channel
        self._host = Host(
            environ=environ,
            clock=plan.clock,
            lock_budget=LockBudget(time.monotonic),
            sysroot=plan.sysroot,
            interval_s=plan.interval_s,
            ignore_masks=plan.ignore_masks,
            only_looks=plan.only_looks,
            container=plan.container,
            set_aside=plan.set_aside,
            on_call=channel.heartbeat.beat,
            working_on=channel.heartbeat.working_on,
            is_ending=channel.heartbeat.is_ending,
            warn=lambda message: channel.send(ProbeWarning(message)),
        )
        self._source: Source | None = None
        self._stand_bys: list[StandBy] = []
        self._mask_watch: MaskWatch | None = None

    def run(self) -> None:
        """Works until the probe is dismissed, and then raises EOFError or BrokenPipeError."""
        while poller := self._open():
            try:
                poller.run()
            except DevicesChanged:
                self._channel.send(Reopening())
                self._channel.flush()
                self.close()
            except (EOFError, BrokenPipeError):
                raise
            except Exception as error:  # whatever a vendor's code raises
                self._channel.send(SourceFailed(self._channel.heartbeat.source, _describe(error)))
                break
        self._wait_for_dismissal()

    def close(self) -> None:
        """Closes the source, its stand-bys and the mask watch, which releases the driver."""
        if self._mask_watch:
            self._mask_watch.close()
            self._mask_watch = None
        while self._stand_bys:
            self._stand_bys.pop().close()
        source = self._source
        self._source = None
        if source:
            with contextlib.suppress(Exception):
                source.close()

    def _wait_for_dismissal(self) -> None:
        while True:
            self._channel.next_command(self._plan.clock.now_ns() + 60 * NS_PER_S)

    def _open(self) -> Poller | None:
        """Tries each source in turn, and sends `Opened`. Returns None if none works."""
        attempts = []
        for name in self._plan.sources:
            self._channel.heartbeat.use_source(name)
            try:
                poller, opened = self._open_source(name)
            except Exception as error:  # whatever a vendor's code raises
                is_absent = isinstance(error, Absent) or self._plan.has_no_card
                attempts.append(Attempt(name, _describe(error), is_absent))
                self.close()
                continue
            attempts.append(Attempt(name, problem=None))
            self._channel.send_first(opened._replace(attempts=tuple(attempts)))
            return poller
        self._channel.send_first(Opened(tuple(attempts)))
        return None

    def _open_source(self, name: str) -> tuple[Poller, Opened]:
        plan = self._plan
        host = self._host
        vendor = importlib.import_module(f"ci_gpu.devices.{plan.vendor}")
        source = vendor.SOURCES[name](host)
        self._source = source
        found = source.discover()
        if not found:
            raise Absent("it lists no device")
        host.working_on("")
        devices, narrowed_by = narrow(found, host, plan.named_devices, vendor.select)
        if devices and plan.is_only_vendor:
            for place in unmatched_places(plan.named_devices, found):
                host.warn(f"entry {place} of CI_GPU_DEVICES (--devices) matches no single device")
        ownership = Ownership(plan.hints, plan.container, host.environ, source.pids_are_local())
        self._stand_bys = make_stand_bys(self._sources_after(name, vendor.SOURCES), devices, host)
        watches_mask = is_mask(narrowed_by) and self._watch_mask(source, found, devices, ownership)
        poller = Poller(source, devices, ownership, self._channel, self._stand_bys, self._mask_watch)
        return poller, Opened((), name, poller.prepare(), narrowed_by, watches_mask)

    def _sources_after(self, name: str, sources: _SourceFactories) -> _SourceFactories:
        """Returns the stand-by sources for `name`: the later sources that CI_GPU_SOURCE allows."""
        names = list(sources)
        later_names = names[names.index(name) + 1 :]
        return {later: sources[later] for later in later_names if later in self._plan.sources}

    def _watch_mask(
        self, source: Source, found: Sequence[Device], devices: Sequence[Device], ownership: Ownership
    ) -> bool:
        """Starts watching the devices outside the mask, if possible. Returns whether all are watched."""
        outside = outside_devices(found, devices)
        if not outside:
            return True
        plan = self._plan
        if plan.only_looks or plan.container:
            return False
        if not devices or not plan.hints.watched_pid:
            return False
        if not source.opens_twice or not ownership.knows_pids:
            return False
        self._mask_watch = MaskWatch(source, outside, plan.hints.watched_pid)
        return True


def _describe(error: Exception) -> str:
    """Formats an error for the user. The type name is included only for an unexpected error."""
    is_expected = isinstance(error, Absent | SourceError | DevicesChanged)
    text = str(error) if is_expected else f"{type(error).__name__}: {error}"
    return text[:_MAX_PROBLEM_CHARACTERS]


def _isolate() -> None:
    """Ensures that the probe leaves no descriptors, core files or child processes behind."""
    for descriptor in (_COMMANDS, _MESSAGES, _HEARTBEAT, _LIFELINE):
        os.set_inheritable(descriptor, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must leave no core file in the checkout
    # When the sidecar dies, the kernel kills this group, vendors' tools included, even inside a hung call.
    with contextlib.suppress(AttributeError, OSError):
        fcntl.fcntl(_LIFELINE, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(_LIFELINE, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(_LIFELINE, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    """Runs a probe until the sidecar dismisses it."""
    _isolate()
    commands = MessageReader(_COMMANDS)
    plan: ProbePlan = commands.read_one()
    channel = ProbeChannel(commands, _MESSAGES, Heartbeat(_HEARTBEAT), plan.clock)
    probe = Probe(plan, os.environ, channel)
    with contextlib.suppress(EOFError, BrokenPipeError):
        probe.run()
    probe.close()
    os.killpg(0, signal.SIGKILL)  # This kills any tool too, and skips the vendor's exit handlers.
