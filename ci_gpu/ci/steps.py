"""Detects the steps of a job, in the CI systems where a background process can observe them."""

import importlib
from collections.abc import Iterator, Mapping
from typing import Protocol

from ci_gpu.ci.systems import running_system
from ci_gpu.model.records import Mark
from ci_gpu.system.clock import Clock


class StepWatcher(Protocol):
    """Watches a job's steps in the background."""

    def take_marks(self) -> Iterator[Mark]:
        """Yields a mark for each change of step since the last call. It never blocks."""


def watch_steps(environ: Mapping[str, str], watched_pid: int | None, clock: Clock) -> StepWatcher | None:
    """Starts watching the job's steps. Returns None if the CI system's steps cannot be observed."""
    system = running_system(environ)
    if system is None or system.steps_module is None:
        return None
    watcher: StepWatcher = importlib.import_module(system.steps_module).watch(environ, watched_pid, clock)
    return watcher
