"""Keeps a command sampled when the sampler that it joined ends before it does."""

import contextlib
import threading

from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.records import End
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.client import Sampling, start_sampler

_POLL_INTERVAL_S = 0.25


class Relay:
    """Monitors a joined sampler on a thread, and replaces it if it exits with its own watched process."""

    def __init__(self, joined: Sampling, warn: Warn) -> None:
        self.sampling = joined  # Updated when the sampler is replaced.
        self._warn = warn
        self._command_ended = threading.Event()
        self._thread = threading.Thread(target=self._monitor, daemon=True)

    def start(self) -> None:
        """Starts the monitoring thread."""
        with contextlib.suppress(RuntimeError):  # Failing to start a thread must not end the command.
            self._thread.start()

    def finish(self) -> None:
        """Stops watching, once the command has ended."""
        self._command_ended.set()
        if self._thread.is_alive():
            self._thread.join(timeouts.FIRST_SAMPLE_IN_RUN_S)

    def _monitor(self) -> None:
        try:
            while not self.sampling.sidecar and not self._command_ended.wait(_POLL_INTERVAL_S):
                if self._has_watched_process_ended():
                    plan = self.sampling.plan._replace(has_own_devices=True)
                    self.sampling = start_sampler(
                        plan, self._warn, first_sample_s=0, attended=True, marks_beginning=False
                    )
        except (OSError, UserError) as error:
            self._warn(f"the sampler has ended, and the rest of the command is not sampled: {error}")

    def _has_watched_process_ended(self) -> bool:
        """Whether the sampler exited because its watched process did.

        A sampler that was stopped deliberately must not be restarted.
        """
        if self.sampling.sampler is None or self.sampling.is_live():
            return False
        segment = self.sampling.segment()
        last = segment.last_record() if segment else None
        return isinstance(last, End) and last.reason == "process_ended"
