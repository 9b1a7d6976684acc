"""The interface through which a source sees the machine and the job's environment."""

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
    """The job's environment, and the callbacks through which a source reports its progress to the probe."""

    environ: Mapping[str, str]
    clock: Clock
    lock_budget: LockBudget
    sysroot: str = "/"  # the directory that contains sys/ and dev/
    interval_s: float = 1.0  # the time between ticks
    ignore_masks: bool = False
    # True for a one-off snapshot, where reading free memory matters more than speed.
    only_looks: bool = False
    container: Container | None = None  # set when the job's container is watched from outside
    # The devices to skip because they hung or crashed a probe, each given by its UUID or as "#index".
    set_aside: frozenset[str] = frozenset()
    # Called before each driver call, to restart the probe's hang timeout.
    on_call: Callable[[], None] = _ignore
    # Called with the device being accessed, so that the device can be set aside if the probe dies.
    working_on: Callable[[str], None] = _ignore
    # Returns True once the probe is shutting down. A source then stops waiting for its tool.
    is_ending: Callable[[], bool] = _never
    warn: Callable[[str], None] = _ignore

    def path(self, relative: str) -> str:
        """Returns where a path such as `sys/...` or `dev/...` lies under the sysroot."""
        return os.path.join(self.sysroot, relative.lstrip("/"))

    def mask(self, variable: str) -> str | None:
        """Returns the job's value of a mask such as CUDA_VISIBLE_DEVICES.

        Returns None if the mask is unset or masks are ignored. Many runtimes treat an empty mask as "no
        devices", which differs from an unset mask.
        """
        return None if self.ignore_masks else self.job_variable(variable)

    def mask_text(self, variable: str) -> str:
        """Returns a mask with whitespace stripped, or "" if it is unset or masks are ignored."""
        mask = self.mask(variable)
        return "" if mask is None else mask.strip()

    def job_variable(self, variable: str) -> str | None:
        """Returns the job's value of one of the `MASK_VARIABLES`, even where masks are ignored."""
        variables = self.container.masks if self.container else self.environ
        return variables.get(variable)

    def each_index(self, count: int) -> Iterator[int]:
        """Yields the indexes of the devices to open, skipping those that are set aside.

        Each index is reported to the probe first, so that if opening a device hangs, only that device is set
        aside.
        """
        for index in range(count):
            if (key := f"#{index}") not in self.set_aside:
                self.working_on(key)
                yield index
        self.working_on("")
