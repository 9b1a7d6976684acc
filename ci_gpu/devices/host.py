"""The machine as a source may see it."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ci_gpu.devices.common.lock_budget import LockBudget
from ci_gpu.model.devices import Container
from ci_gpu.system.clock import Clock


def _ignore(*_: object) -> None:
    pass


def _never() -> bool:
    return False


class Host(NamedTuple):
    """The job's surroundings, and the callbacks through which a source tells the probe what it is doing."""

    environ: Mapping[str, str]
    clock: Clock
    lock_budget: LockBudget
    sysroot: str = "/"
    interval_s: float = 1.0
    ignore_masks: bool = False
    only_looks: bool = False  # for a snapshot, which needs free memory more than speed
    container: Container | None = None  # set when the job's container is watched from outside
    set_aside: frozenset[str] = frozenset()  # the UUID or "#index" of devices that hung or crashed a probe
    on_call: Callable[[], None] = _ignore  # before each call into the driver, whose deadline begins then
    working_on: Callable[[str], None] = _ignore  # names the device to set aside if the probe dies now
    is_ending: Callable[[], bool] = _never  # if so, a source stops waiting for a tool
    warn: Callable[[str], None] = _ignore

    def path(self, relative: str) -> str:
        """Returns where a path such as `sys/...` or `dev/...` lies under the sysroot."""
        return os.path.join(self.sysroot, relative.lstrip("/"))

    def mask(self, variable: str) -> str | None:
        """Returns the job's value of a mask such as CUDA_VISIBLE_DEVICES.

        It is None if the mask is unset or masks are ignored. To many runtimes an empty mask means no device.
        """
        return None if self.ignore_masks else self.job_variable(variable)

    def mask_text(self, variable: str) -> str:
        """Returns a mask without the blanks around it, for a runtime that takes an unset mask as empty."""
        mask = self.mask(variable)
        return "" if mask is None else mask.strip()

    def job_variable(self, variable: str) -> str | None:
        """Returns the job's value of one of the `MASK_VARIABLES`, even where masks are ignored."""
        variables = self.container.masks if self.container else self.environ
        return variables.get(variable)

    def each_index(self, count: int) -> Iterator[int]:
        """Yields the indexes of the devices to open, skipping those that are set aside.

        It tells the probe of each, so that a device that hangs while it is opened is set aside alone.
        """
        for index in range(count):
            if (key := f"#{index}") not in self.set_aside:
                self.working_on(key)
                yield index
        self.working_on("")
