"""Waits, off the sampling thread, for the job's container to exist."""

import os
import threading
import time
from collections.abc import Mapping

from ci_gpu.ci.containers import inspect_container
from ci_gpu.model.devices import Container
from ci_gpu.model.errors import UserError, Warn

_FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 2
_PAUSE_AFTER_ERROR_S = 5


class ContainerWait:
    """Polls the container engine on a thread until the `wanted` container exists, and then sets `found`."""

    def __init__(self, wanted: str, environ: Mapping[str, str], sysroot: str, warn: Warn) -> None:
        self.wanted = wanted
        self.found: Container | None = None
        self.descriptor, self._notify = os.pipe()  # readable once the container is found
        threading.Thread(target=self._poll, args=(environ, sysroot, warn), daemon=True).start()

    def _poll(self, environ: Mapping[str, str], sysroot: str, warn: Warn) -> None:
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                self.found = inspect_container(self.wanted, environ, sysroot)
            except UserError as error:
                warn(f"{error}; nothing is sampled until the container is found")
                pause_s = _PAUSE_AFTER_ERROR_S
            if self.found:
                os.write(self._notify, b".")
                return
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.5, _LONGEST_PAUSE_S)
