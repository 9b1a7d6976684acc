"""The sampling thread's side of the watch for hangs. It only queues records, and never waits."""

import threading
from collections import deque
from collections.abc import Callable

from ci_gpu.model.records import Alert, End, Record, RunStart, Sample, Stacks
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.inbox import INBOX
from ci_gpu.settings.thresholds import DEFAULT_STALL_AFTER_NS
from ci_gpu.sidecar.hangs.exchange import Exchange, KnownHang
from ci_gpu.sidecar.plan import SessionPlan
from ci_gpu.sidecar.recorder import Recorder
from ci_gpu.system.clock import Clock

_MOST_START_DELAY_S = 5  # a short job is spared the imports of the watcher's thread


class HangWatcher:
    """Watches one run for a hang, on a thread of its own. Make `notice` the recorder's last listener."""

    def __init__(
        self, plan: SessionPlan, run: RunStart, recorder: Recorder, clock: Clock, control: str
    ) -> None:
        """`control` is the sampler's control folder, which holds its inbox."""
        # Each is called on the sampling thread, once in a stall, when the job is known to hang for good.
        self.on_hang: list[Callable[[Stacks], None]] = []
        self._plan = plan
        self._inbox = f"{control}/{INBOX}"
        self._run = run
        self._recorder = recorder
        self._clock = clock
        self._exchange = Exchange()
        self._thread: threading.Thread | None = None

    def notice(self, record: Record) -> None:
        """Passes a record to the watcher's thread, and at each tick records what that thread has found."""
        exchange = self._exchange
        exchange.records.append(record)
        if type(record) is Sample:
            if self._thread is None:
                self._thread = threading.Thread(target=self._watch, name="ci-gpu-hangs", daemon=True)
                self._thread.start()
            if exchange.results:
                self._deliver(exchange.results)
        elif type(record) is End:
            exchange.close()

    def look_if_still(self) -> None:
        """Has the stacks taken and recorded soon, if the job stands still. Any thread may call it."""
        self._exchange.is_glance_wanted = True
        self._exchange.wake.set()

    def _deliver(self, results: deque[Stacks | Alert | KnownHang]) -> None:
        while results:
            result = results.popleft()
            if isinstance(result, KnownHang):
                for callback in self.on_hang:
                    callback(result.stacks)
            elif isinstance(result, Alert):
                self._recorder.alert(result)
            else:
                self._recorder.add(result)

    def _watch(self) -> None:
        after_ns = self._run.stall_after_ns or DEFAULT_STALL_AFTER_NS
        self._exchange.wake.wait(min(after_ns / NS_PER_S / 4, _MOST_START_DELAY_S))
        try:
            from ci_gpu.sidecar.hangs.monitor import Monitor

            monitor = Monitor(self._plan, self._run, self._exchange, self._clock, self._recorder, self._inbox)
            monitor.run()
        except Exception as error:  # Only the type is shown, since a message could hold a name from the job.
            self._recorder.warn(f"hangs are no longer watched for: internal error: {type(error).__name__}")
        self._exchange.records = deque(maxlen=0)
