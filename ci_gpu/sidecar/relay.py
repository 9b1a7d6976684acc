"""Keeps a command sampled when the sampler that it joined ends before it does."""

import contextlib
import threading

from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.records import End
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.client import Sampling, start_sampler

_LOOK_EVERY_S = 0.25


class Relay:
    """Watches a joined sampler on a thread, and starts a new one if that ends with its own command."""

    def __init__(self, joined: Sampling, warn: Warn) -> None:
        self.sampling = joined  # later, the one that it has started or joined in its place
        self._warn = warn
        self._command_ended = threading.Event()
        self._thread = threading.Thread(target=self._stand_by, daemon=True)

    def start(self) -> None:
        """Starts to watch."""
        with contextlib.suppress(RuntimeError):  # no thread can be had, which must not end the command
            self._thread.start()

    def finish(self) -> None:
        """Stops watching, once the command has ended."""
        self._command_ended.set()
        if self._thread.is_alive():
            self._thread.join(timeouts.FIRST_SAMPLE_IN_RUN_S)

    def _stand_by(self) -> None:
        try:
            while not self.sampling.sidecar and not self._command_ended.wait(_LOOK_EVERY_S):
                if self._has_watched_process_ended():
                    plan = self.sampling.plan._replace(has_own_devices=True)
                    self.sampling = start_sampler(
                        plan, self._warn, first_sample_s=0, attended=True, marks_beginning=False
                    )
        except (OSError, UserError) as error:
            self._warn(f"the sampler has ended, and the rest of the command is not sampled: {error}")

    def _has_watched_process_ended(self) -> bool:
        """Whether the sampler has ended because its process did. One that was stopped is meant to stay so."""
        if self.sampling.sampler is None or self.sampling.is_live():
            return False
        segment = self.sampling.segment()
        last = segment.last_record() if segment else None
        return isinstance(last, End) and last.reason == "process_ended"
