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
    """Whether packing's scheduler may replace xdist's. If not, each worker still books its own tests."""
    if config.getoption("dist") == "each":
        return False
    xdist_session = config.pluginmanager.get_plugin("dsession")
    hooks = config.hook.pytest_xdist_make_scheduler.get_hookimpls()
    if any(hook.plugin is not xdist_session for hook in hooks):  # the suite has a scheduler of its own
        return False
    specs = config.option.tx  # such as "popen", "4*popen" or "ssh=host"
    if len(specs) == 1 and "*" not in specs[0]:  # A single worker gains nothing from reordering its tests.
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
        self._workers: dict[str, PackedWorker] = {}  # the workers that have not ended, keyed by id
        self._worker_count = 0

    def pytest_xdist_setupnodes(self, specs: list[object]) -> None:
        """Records the number of workers."""
        self._worker_count = len(specs)

    def pytest_xdist_newgateway(self, gateway: Gateway) -> None:
        """Chooses a worker's first device and sets its mask, before it imports any of the job's code."""
        if self._suite_spreads_itself:
            device_count = max(1, len(self._readings.devices))
            self._workers[gateway.id] = PackedWorker(worker_number(gateway.id) % device_count)
            return
        positions_in_use = [worker.first_device_position for worker in self._workers.values()]
        least_used_position = min(
            range(rotation_count(self._readings, os.environ)), key=positions_in_use.count
        )
        self._workers[gateway.id] = PackedWorker(least_used_position)
        if variables := rotated_mask(self._readings, least_used_position):
            channel = gateway.remote_exec(_SET_VARIABLES)
            channel.send(variables)
            channel.waitclose()

    def pytest_configure_node(self, node: WorkerController) -> None:
        """Opens the channel on which the worker will describe the tests that it has collected."""
        worker = self._workers[node.gateway.id]
        channel = node.gateway.newchannel()
        channel.setcallback(worker.receive_tests)
        worker.channel = channel
        rotation = 0 if self._suite_spreads_itself else worker.first_device_position
        node.workerinput[WORKER_INPUT] = (channel, rotation, self._config.getoption("dist"))

    def pytest_xdist_make_scheduler(self) -> PackScheduling:
        """Replaces xdist's scheduler with packing's scheduler."""
        return PackScheduling(self._config, self._workers, self._worker_count, self._readings.devices)

    @pytest.hookimpl(trylast=True)
    def pytest_testnodedown(self, node: WorkerController, error: object) -> None:
        """Lets a finished worker exit. xdist would keep the process, and its GPU context, until the end."""
        self._workers.pop(node.gateway.id, None)
        if error is None:
            node.ensure_teardown()
