"""Goes on sampling for a command that joined another's sampler, and outlives that other command."""

import contextlib
import threading

from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.records import End
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.client import Sampling, start_sampler

_LOOK_EVERY_S = 0.25


class Relay:
    """Stands by in a thread while the command runs."""

    def __init__(self, joined: Sampling, warn: Warn) -> None:
        self.sampling = joined  # later, the one that it has started or joined in its place
        self._warn = warn
        self._command_ended = threading.Event()
        self._thread = threading.Thread(target=self._stand_by, daemon=True)

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # no thread can be had, which must not end the command
            self._thread.start()

    def finish(self) -> None:
        self._command_ended.set()
        if self._thread.is_alive():
            self._thread.join(timeouts.FIRST_SAMPLE_IN_RUN_S)

    def _stand_by(self) -> None:
        try:
            while not self.sampling.sidecar and not self._command_ended.wait(_LOOK_EVERY_S):
                if self._has_run_its_course():
                    plan = self.sampling.plan._replace(has_own_devices=True)
                    self.sampling = start_sampler(
                        plan, self._warn, first_sample_s=0, attended=True, marks_beginning=False
                    )
        except (OSError, UserError) as error:
            self._warn(f"the sampler has ended, and the rest of the command is not sampled: {error}")

    def _has_run_its_course(self) -> bool:
        """A sampler that was stopped is meant to stay so."""
        if self.sampling.sampler is None or self.sampling.is_live():
            return False
        segment = self.sampling.segment()
        last = segment and segment.last_record()
        return isinstance(last, End) and last.reason == "process_ended"
