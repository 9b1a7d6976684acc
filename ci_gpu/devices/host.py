"""The machine as a source may see it."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ci_gpu.devices.common.lock_budget import LockBudget
from ci_gpu.model.devices import Container
from ci_gpu.system.clock import Clock


def _ignore(*_: object) -> None:
    pass


class Host(NamedTuple):
    """What the probe gives a source: the job's surroundings, and ways to tell what it is doing."""

    environ: Mapping[str, str]
    clock: Clock
    lock_budget: LockBudget
    sysroot: str = "/"
    interval_s: float = 1.0
    ignore_masks: bool = False
    only_looks: bool = False  # for a snapshot, which needs free memory more than speed
    container: Container | None = None  # set when the job's container is watched from outside
    set_aside: frozenset[str] = frozenset()  # keys that hung or crashed an earlier probe
    on_call: Callable[[], None] = _ignore  # before each call into the driver, whose deadline begins then
    working_on: Callable[[str], None] = _ignore  # names the key to blame if the probe dies now
    is_ending: Callable[[], bool] = bool  # if so, a source stops waiting for a tool
    warn: Callable[[str], None] = _ignore

    def path(self, relative: str) -> str:
        """`sys/...` or `dev/...` under the sysroot."""
        return os.path.join(self.sysroot, relative.lstrip("/"))

    def mask(self, variable: str) -> str | None:
        """A process-level mask such as CUDA_VISIBLE_DEVICES, as the job sees it. Empty is not unset."""
        return None if self.ignore_masks else self.job_variable(variable)

    def job_variable(self, variable: str) -> str | None:
        """One of `model.MASK_VARIABLES`, also where masks are ignored."""
        return (self.container.masks if self.container else self.environ).get(variable)

    def each_index(self, count: int) -> Iterator[int]:
        """For discovery, so that a device that hangs is set aside alone. It passes over those that are."""
        for index in range(count):
            if (key := f"#{index}") not in self.set_aside:
                self.working_on(key)
                yield index
        self.working_on("")
