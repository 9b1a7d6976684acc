"""The hooks of xdist's controller when tests are packed. It never starts, replaces or renames a worker."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import pytest

from .feed import await_history, read_readings, spreads_itself
from .link import WORKER_INPUT, worker_number
from .masks import rotated_mask, rotation_count
from .scheduler import PackedWorker, PackScheduling

if TYPE_CHECKING:
    from execnet import Gateway
    from xdist.workermanage import WorkerController

_SET_VARIABLES = "import os; os.environ.update(channel.receive())"


def can_schedule(config: pytest.Config) -> bool:
    """Whether packing may choose each worker's tests. If not, each worker packs as a plain pytest does."""
    if config.getoption("dist") == "each":
        return False
    xdist_session = config.pluginmanager.get_plugin("dsession")
    hooks = config.hook.pytest_xdist_make_scheduler.get_hookimpls()
    if any(hook.plugin is not xdist_session for hook in hooks):  # the suite has a scheduler of its own
        return False
    specs = config.option.tx  # such as "popen", "4*popen" or "ssh=host"
    if len(specs) == 1 and "*" not in specs[0]:  # one worker gains nothing from another order
        return False
    return all(map(_is_on_this_host, specs))


def _is_on_this_host(spec: str) -> bool:
    without_count = spec.rpartition("*")[2]
    return without_count.startswith("popen") and "via=" not in spec


class Controller:
    """A pytest plugin that gives xdist packing's scheduler, and each worker its mask of devices."""

    def __init__(self, config: pytest.Config, folder: str) -> None:
        await_history(folder)
        self._config = config
        self._readings = read_readings(folder)
        self._suite_spreads_itself = spreads_itself(folder)
        self._workers: dict[str, PackedWorker] = {}  # by id, until each has ended
        self._worker_count = 0

    def pytest_xdist_setupnodes(self, specs: list[object]) -> None:
        """Notes how many workers were asked for."""
        self._worker_count = len(specs)

    def pytest_xdist_newgateway(self, gateway: Gateway) -> None:
        """Gives a worker its first device, before it has imported anything of the job's."""
        if self._suite_spreads_itself:
            device_count = max(1, len(self._readings.devices))
            self._workers[gateway.id] = PackedWorker(worker_number(gateway.id) % device_count)
            return
        taken = [worker.first_position for worker in self._workers.values()]
        least_taken = min(range(rotation_count(self._readings, os.environ)), key=taken.count)
        self._workers[gateway.id] = PackedWorker(least_taken)
        if variables := rotated_mask(self._readings, least_taken):
            channel = gateway.remote_exec(_SET_VARIABLES)
            channel.send(variables)
            channel.waitclose()

    def pytest_configure_node(self, node: WorkerController) -> None:
        """Opens the link on which the worker tells what it has collected."""
        worker = self._workers[node.gateway.id]
        channel = node.gateway.newchannel()
        channel.setcallback(worker.receive_tests)
        worker.channel = channel
        rotation = 0 if self._suite_spreads_itself else worker.first_position
        node.workerinput[WORKER_INPUT] = (channel, rotation, self._config.getoption("dist"))

    def pytest_xdist_make_scheduler(self) -> PackScheduling:
        """Gives xdist packing's scheduler in the place of its own."""
        return PackScheduling(self._config, self._workers, self._worker_count, self._readings.devices)

    @pytest.hookimpl(trylast=True)
    def pytest_testnodedown(self, node: WorkerController, error: object) -> None:
        """Lets a finished worker's process exit. xdist would keep it, and its GPU context, to the end."""
        self._workers.pop(node.gateway.id, None)
        if error is None:
            node.ensure_teardown()
