"""The probe process: the only place where vendor code runs."""

import contextlib
import fcntl
import importlib
import os
import resource
import signal
import time
from collections.abc import Mapping

from ci_gpu.devices.common.lock_budget import LockBudget
from ci_gpu.devices.host import Host
from ci_gpu.devices.scope import narrow, unmatched_places
from ci_gpu.devices.source import Absent, DevicesChanged, Source, SourceError
from ci_gpu.devices.stand_by import StandBy, stand_bys
from ci_gpu.model.devices import is_mask
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.heartbeat import Heartbeat
from ci_gpu.sampler.probe.channel import Channel
from ci_gpu.sampler.probe.mask_watch import MaskWatch, outside_devices
from ci_gpu.sampler.probe.ownership import Ownership
from ci_gpu.sampler.probe.poller import Poller
from ci_gpu.sampler.protocol import Attempt, Broken, Opened, ProbePlan, Reopening, Warned
from ci_gpu.system.spawn import FIRST_PASSED_DESCRIPTOR, MessageReader

_COMMANDS, _MESSAGES, _HEARTBEAT, _LIFELINE = range(FIRST_PASSED_DESCRIPTOR, FIRST_PASSED_DESCRIPTOR + 4)


class Probe:
    """Opens the first of a vendor's sources that works, and again whenever its devices change."""

    def __init__(self, plan: ProbePlan, environ: Mapping[str, str], channel: Channel) -> None:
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
            working_on=channel.working_on,
            is_ending=channel.heartbeat.is_ending,
            warn=lambda message: channel.send(Warned(message)),
        )
        self._source: Source | None = None
        self._stand_bys: list[StandBy] = []
        self._mask_watch: MaskWatch | None = None

    def run(self) -> None:
        """Raises EOFError or BrokenPipeError once it is dismissed."""
        while poller := self._open():
            try:
                poller.run()
            except DevicesChanged:
                self._channel.send(Reopening())
                self._channel.flush()
                self.close()
            except (EOFError, BrokenPipeError):
                raise
            except Exception as error:
                self._channel.send(Broken(self._channel.source, _problem(error)))
                break
        while True:
            self._channel.next_command(self._plan.clock.now_ns() + 60 * NS_PER_S)

    def _open(self) -> Poller | None:
        attempts = []
        for name in self._plan.sources:
            self._channel.use_source(name)
            try:
                poller, opened = self._open_source(name)
            except Exception as error:
                attempts.append(
                    Attempt(name, _problem(error), isinstance(error, Absent) or self._plan.has_no_card)
                )
                self.close()
                continue
            self._channel.send_first(opened._replace(attempts=(*attempts, Attempt(name, None))))
            return poller
        self._channel.send_first(Opened(tuple(attempts)))
        return None

    def _open_source(self, name: str) -> tuple[Poller, Opened]:
        plan = self._plan
        host = self._host
        vendor = importlib.import_module(f"ci_gpu.devices.{plan.vendor}")
        source = self._source = vendor.SOURCES[name](host)
        found = source.discover()
        if not found:
            raise Absent("it lists no device")
        host.working_on("")
        devices, narrowed_by = narrow(found, host, plan.named_devices, vendor.select)
        if devices and plan.is_only_vendor:
            for place in unmatched_places(plan.named_devices, found):
                host.warn(f"entry {place} of CI_GPU_DEVICES (--devices) matches no single device")
        ownership = Ownership(plan.signs, plan.container, host.environ, source.pids_are_local())
        # An earlier source has failed, and the plan has only those that CI_GPU_SOURCE allows.
        later = list(vendor.SOURCES)[list(vendor.SOURCES).index(name) + 1 :]
        self._stand_bys = stand_bys({n: vendor.SOURCES[n] for n in later if n in plan.sources}, devices, host)
        outside = outside_devices(found, devices) if is_mask(narrowed_by) else []
        can_watch = source.opens_twice and ownership.knows_pids and not (plan.only_looks or plan.container)
        if devices and outside and can_watch and plan.signs.watched_pid:
            self._mask_watch = MaskWatch(source, outside, plan.signs.watched_pid)
        watches_mask = is_mask(narrowed_by) and (self._mask_watch is not None or not outside)
        poller = Poller(source, devices, ownership, self._channel, self._stand_bys, self._mask_watch)
        return poller, Opened((), name, poller.prepare(), narrowed_by, watches_mask)

    def close(self) -> None:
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


def _problem(error: Exception) -> str:
    expected = isinstance(error, Absent | SourceError | DevicesChanged)
    return (str(error) if expected else f"{type(error).__name__}: {error}")[:500]


def _isolate() -> None:
    for descriptor in (_COMMANDS, _MESSAGES, _HEARTBEAT, _LIFELINE):
        os.set_inheritable(descriptor, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must leave no core file in the checkout
    # When the sampler dies, the kernel kills this group, vendors' tools included, even inside a hung call.
    with contextlib.suppress(AttributeError, OSError):
        fcntl.fcntl(_LIFELINE, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(_LIFELINE, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(_LIFELINE, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    _isolate()
    commands = MessageReader(_COMMANDS)
    plan: ProbePlan = commands.read_one()
    probe = Probe(plan, os.environ, Channel(commands, _MESSAGES, Heartbeat(_HEARTBEAT), plan.clock))
    with contextlib.suppress(EOFError, BrokenPipeError):
        probe.run()
    probe.close()
    os.killpg(0, signal.SIGKILL)  # ends any tool too, and runs no vendor's exit handler
