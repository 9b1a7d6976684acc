"""The hooks of xdist's controller when tests are packed."""

from __future__ import annotations

import shutil
import tempfile
from contextlib import suppress
from typing import Any, Generator

import pytest

from ..inprocess.ids import Namer
from ..inprocess.marker import DIED
from ..inprocess.sender import Sender
from .exchange import WORKER_INPUT, Exchange
from .feed import await_history, read_readings
from .scheduler import PackScheduling
from .workers import Workers

_UNCONFIRMED = "It failed beside other tests, and the run ended before it could be run alone."
_LEFT_OVER = "Some tests were not run, since the workers that were to run them crashed while starting."


def can_schedule(config: Any) -> bool:
    """If not, each worker packs as a plain pytest does."""
    dsession = config.pluginmanager.get_plugin("dsession")
    has_own = any(
        each.plugin is not dsession for each in config.hook.pytest_xdist_make_scheduler.get_hookimpls()
    )
    are_local = all(
        spec.rpartition("*")[2].startswith("popen") and "via=" not in spec for spec in config.option.tx
    )
    return are_local and not has_own and config.getoption("dist") != "each" and Workers.is_supported(dsession)


class Controller:
    """Gives xdist its scheduler, and each worker its mask."""

    def __init__(self, session: Any, folder: str, sender: Sender) -> None:
        await_history(folder)
        self._session, self._sender, readings = session, sender, read_readings(folder)
        self._dsession = session.config.pluginmanager.get_plugin("dsession")
        self._workers = Workers(self._dsession, readings)
        self._exchange = Exchange(tempfile.mkdtemp(prefix="ci-gpu-pack-"))
        room_bytes = [device.capacity_bytes - device.used_bytes for device in readings.devices]
        self._scheduler = PackScheduling(session.config, self._workers, self._exchange, room_bytes)

    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        self._workers.count = len(specs)

    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        self._workers.set_mask(gateway, is_rotated=self._scheduler.is_packing)

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[WORKER_INPUT] = (self._exchange.folder, node.gateway.id)
        self._workers.set_name(node)

    def pytest_xdist_make_scheduler(self) -> PackScheduling:
        return self._scheduler

    @pytest.hookimpl(trylast=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._workers.end(node, has_crashed=error is not None)
        if error is not None and (test_id := self._scheduler.running_beside_others(node)):
            with suppress(OSError):
                self._sender.send("test_end", Namer().name(test_id), None, outcome=DIED)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, None]:
        outcome = yield
        if self._session.shouldfail:  # a confirmed failure has stopped it, and the rest count as not run
            return
        for index, (node, failure) in sorted(self._scheduler.unconfirmed.items()):
            assert self._scheduler.collection
            test_id = self._scheduler.collection[index]
            text = f"{_UNCONFIRMED}\n{failure}"
            report = pytest.TestReport(
                test_id, (test_id.partition("::")[0], None, test_id), {}, "failed", text, "call"
            )
            report.node = node  # type: ignore[attr-defined]
            self._session.config.hook.pytest_runtest_logreport(report=report)
        if self._scheduler.has_pending and not (outcome.excinfo or self._session.testsfailed):
            error = pytest.CollectReport("ci-gpu", "failed", _LEFT_OVER, [])
            self._session.config.hook.pytest_collectreport(report=error)

    def pytest_unconfigure(self) -> None:
        shutil.rmtree(self._exchange.folder, ignore_errors=True)
