"""Waits, off the sampling thread, for the job's container to exist."""

import os
import threading
import time
from collections.abc import Mapping

from ci_gpu.ci.containers import inspect_container
from ci_gpu.model.devices import Container
from ci_gpu.model.errors import UserError, Warn


class ContainerWait:
    """Waits, on a thread, for the job's container to exist."""

    def __init__(self, wanted: str, environ: Mapping[str, str], sysroot: str, warn: Warn) -> None:
        self.wanted = wanted
        self.found: Container | None = None
        self.descriptor, self._notify = os.pipe()  # readable once it is found
        threading.Thread(target=self._look, args=(environ, sysroot, warn), daemon=True).start()

    def _look(self, environ: Mapping[str, str], sysroot: str, warn: Warn) -> None:
        pause_s = 0.2
        while True:
            try:
                self.found = inspect_container(self.wanted, environ, sysroot)
            except UserError as error:
                warn(f"{error}; nothing is sampled until the container is found")
                pause_s = 5
            if self.found:
                os.write(self._notify, b".")
                return
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.5, 2)
