"""The hooks of xdist's controller when tests are packed. It never starts, replaces or renames a worker."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import pytest

from .feed import await_history, read_readings, spreads_itself
from .link import WORKER_INPUT, received, worker_number
from .masks import rotated_mask, rotation_count
from .scheduler import PackScheduling, Worker

if TYPE_CHECKING:
    from execnet import Gateway
    from xdist.workermanage import WorkerController

_SET_VARIABLES = "import os; os.environ.update(channel.receive())"


def can_schedule(config: pytest.Config) -> bool:
    """Whether packing may choose each worker's tests. If not, each worker packs as a plain pytest does."""
    dsession = config.pluginmanager.get_plugin("dsession")
    schedulers = config.hook.pytest_xdist_make_scheduler.get_hookimpls()
    if any(each.plugin is not dsession for each in schedulers) or config.getoption("dist") == "each":
        return False
    specs = config.option.tx
    if len(specs) == 1 and "*" not in specs[0]:  # one worker gains nothing from another order
        return False
    return all(spec.rpartition("*")[2].startswith("popen") and "via=" not in spec for spec in specs)


class Controller:
    """A pytest plugin that gives xdist its scheduler, and each worker its mask."""

    def __init__(self, config: pytest.Config, folder: str) -> None:
        await_history(folder)
        self._config = config
        self._readings = read_readings(folder)
        self._spreads_itself = spreads_itself(folder)
        self._workers: dict[str, Worker] = {}  # by id, until each has ended
        self._worker_count = 0

    def pytest_xdist_setupnodes(self, specs: list[object]) -> None:
        """Notes how many workers were asked for."""
        self._worker_count = len(specs)

    def pytest_xdist_newgateway(self, gateway: Gateway) -> None:
        """Gives a worker its first device, before it has imported anything of the job's."""
        if self._spreads_itself:
            self._workers[gateway.id] = Worker(
                worker_number(gateway.id) % max(1, len(self._readings.devices))
            )
            return
        taken = [worker.first_place for worker in self._workers.values()]
        rotation = min(range(rotation_count(self._readings, os.environ)), key=taken.count)
        self._workers[gateway.id] = Worker(rotation)
        if variables := rotated_mask(self._readings, rotation):
            channel = gateway.remote_exec(_SET_VARIABLES)
            channel.send(variables)
            channel.waitclose()

    def pytest_configure_node(self, node: WorkerController) -> None:
        """Opens the link on which the worker tells what it has collected."""
        worker = self._workers[node.gateway.id]

        def receive(rows: Any) -> None:
            worker.tests = received(rows)

        channel = node.gateway.newchannel()
        channel.setcallback(receive)
        worker.channel = channel
        node.workerinput[WORKER_INPUT] = (channel, 0 if self._spreads_itself else worker.first_place)

    def pytest_xdist_make_scheduler(self) -> PackScheduling:
        """Replaces xdist's own."""
        return PackScheduling(self._config, self._workers, self._worker_count, self._readings.devices)

    @pytest.hookimpl(trylast=True)
    def pytest_testnodedown(self, node: WorkerController, error: object) -> None:
        """Lets a finished worker's process exit. xdist would keep it, and its context, to the end."""
        self._workers.pop(node.gateway.id, None)
        if error is None:
            node.ensure_teardown()
