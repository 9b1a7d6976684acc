"""Reports the GPU memory of a test's subprocess, such as a rank or a server, from its framework's counters.

A framework keeps what it has reserved until it empties its cache or the process ends, and until then the
driver shows that memory. So a short spike can hide only behind one of these, and the counters are read before
each. A signal ends a process without warning, but a test usually waits for an answer before it sends one. So
the counters are also read before the process answers. They are never reset. A process that answers too often
for that says so before it skips a reading, so that its figures are not taken for complete.

A reading waits for the allocator's lock, which a thread that hangs on the GPU may hold. So a watchdog or a
heartbeat must never read: only the main thread and the thread that started the GPU do, or a thread that is
about to take that lock anyway.
"""

from __future__ import annotations

import sys
import threading
from _thread import allocate_lock, get_ident
from functools import partial, wraps
from types import ModuleType
from typing import Callable

from .allocators import Allocator, AllocatorReading
from .counter_row import CounterRow, device_fields
from .frameworks import Frameworks
from .imports import ImportWatcher, call_safely
from .mailbox import now_ns
from .meter import NOISE_BYTES
from .real import calls
from .sender import Sender
from .torch_hooks import PassiveListener, TorchHooks

# The methods through which a process answers another, by module and class.
_ANSWERS = (
    ("socket", "socket", ("send", "sendall", "sendmsg")),
    ("multiprocessing.connection", "Connection", ("_send_bytes",)),
    ("multiprocessing.queues", "Queue", ("put",)),  # which leaves the sending to another thread
    ("zmq", "Socket", ("send",)),
)
_CACHE_RELEASES = ("_cuda_emptyCache", "_xpu_emptyCache", "_accelerator_emptyCache")  # in `torch._C`
_TIME_SHARE = 0.02  # the most of the process's time that readings may take, in the long run
_MOST_SAVED_NS = 200_000_000  # the most time that they may take in a burst
_MESSAGE_COST_NS = 2_000_000  # This is charged for each message, to keep the recording small.
_EXIT_WAIT_S = 0.1  # how long the last reading waits for one in another thread


class _Level:
    """What one allocator holds, and the most that it has held since the last message."""

    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator
        self.latest = AllocatorReading()
        self._live_peak_bytes = 0  # in the whole life of the process
        self._most_reserved_bytes = 0
        self._sent_reserved_bytes = 0
        self._sent_peak_bytes = 0

    def read(self) -> None:
        reading = self.allocator.read()
        is_new_peak = reading.reserved_peak_bytes > self.latest.reserved_peak_bytes
        reserved_bytes = reading.reserved_peak_bytes if is_new_peak else reading.reserved_bytes
        self._most_reserved_bytes = max(self._most_reserved_bytes, reserved_bytes)
        self._live_peak_bytes = max(self._live_peak_bytes, reading.peak_bytes)
        self.latest = reading

    @property
    def has_changed(self) -> bool:
        if self._live_peak_bytes > self._sent_peak_bytes + NOISE_BYTES:
            return True
        if self._most_reserved_bytes > self._sent_reserved_bytes:
            return True
        return self.latest.reserved_bytes != self._sent_reserved_bytes

    def take_row(self) -> CounterRow:
        row = CounterRow(
            *device_fields(self.allocator),
            end_bytes=self.latest.live_bytes,
            least_peak_bytes=self._live_peak_bytes,
            most_reserved_bytes=self._most_reserved_bytes,
            end_reserved_bytes=self.latest.reserved_bytes,
        )
        self._sent_reserved_bytes = self.latest.reserved_bytes
        self._sent_peak_bytes = self._live_peak_bytes
        self._most_reserved_bytes = 0
        return row


class ChildMemoryReporter(PassiveListener):
    """Sends `ChildMemory` records for a process that a test has started, and that uses a GPU framework."""

    def __init__(self, inbox: str, test_process: str) -> None:
        self._sender = Sender(inbox)
        self._test_process = test_process
        self._pid = calls.getpid()
        self._working_threads = {get_ident(), threading.main_thread().ident}
        self._frameworks = Frameworks(TorchHooks(self))
        self._levels: list[_Level] = []
        self._lock = allocate_lock()
        self._has_announced = False
        self._has_exited = False
        self._free_from_ns = 0  # the time by which the process will have earned what the readings have taken
        self._may_skip = False  # what the last message said

    def install(self, imports: ImportWatcher) -> None:
        """Arranges for the readings."""
        for module, class_name, names in _ANSWERS:
            imports.after_import(module, partial(self._wrap_class, class_name, names))
        call_safely(self._wrap_answer, sys.stdout, "flush")
        for name in _CACHE_RELEASES:
            call_safely(self._wrap_release, sys.modules.get("torch._C"), name)

    def announce(self) -> None:
        """Says that the process has started a GPU, which it may never get to say more about."""
        self._has_announced = True
        self._sender.send("child_memory", "", self._sender.identity(), test_process=self._test_process)

    def before_reset(self) -> None:
        """Reads the counters before the job resets them."""
        self._update(must_read=True)

    def after_reset(self, ordinal: int, *, of_peaks: bool) -> None:
        """Makes any peak after the job's reset count as a new one."""
        for level in self._levels:
            if of_peaks and level.allocator.ordinal == ordinal:
                level.latest = level.latest._replace(reserved_peak_bytes=0)

    def before_exit(self) -> None:
        """Sends the last reading."""
        if get_ident() not in self._working_threads:
            return
        if self._is_active() and self._lock.acquire(timeout=_EXIT_WAIT_S):
            self._has_exited = True
            self._may_skip = False
            self._read()
            if self._levels or self._has_announced:
                self._send()

    def _wrap_class(self, class_name: str, names: tuple[str, ...], module: ModuleType) -> None:
        for name in names:
            self._wrap_answer(getattr(module, class_name), name)

    def _wrap_answer(self, owner: object, name: str) -> None:
        answer = getattr(owner, name)

        @wraps(answer)
        def wrapper(*args: object, **kwargs: object) -> object:
            if get_ident() in self._working_threads:
                self._update(must_read=False)
            return answer(*args, **kwargs)

        setattr(owner, name, wrapper)

    def _wrap_release(self, native: object, name: str) -> None:
        release: Callable[..., None] = getattr(native, name)

        @wraps(release)
        def wrapper(*args: object, **kwargs: object) -> None:
            self._update(must_read=True)
            release(*args, **kwargs)
            self._update(must_read=True)

        setattr(native, name, wrapper)

    def _is_active(self) -> bool:
        """Whether the counters may be read. In a forked child, the allocator's lock may never be released."""
        return not self._has_exited and calls.getpid() == self._pid

    def _update(self, *, must_read: bool) -> None:
        """Reads the counters and sends any change, as far as the share of time allows. It never raises."""
        if not self._is_active() or not self._lock.acquire(blocking=False):
            return
        try:
            start_ns = now_ns()
            has_time = self._saved_ns(start_ns) > 0
            if has_time or must_read:
                self._read()
            if has_time:
                self._send_changes(start_ns)
        except Exception:
            return
        finally:
            self._lock.release()

    def _send_changes(self, start_ns: int) -> None:
        """Charges the time since `start_ns`, and sends the levels if any has changed, or `_may_skip` has."""
        self._charge(start_ns, now_ns() - start_ns)
        may_skip = self._saved_ns(start_ns) <= _MESSAGE_COST_NS
        if may_skip != self._may_skip or any(level.has_changed for level in self._levels):
            self._may_skip = may_skip
            self._charge(start_ns, _MESSAGE_COST_NS)
            self._send()

    def _saved_ns(self, time_ns: int) -> float:
        """How much time readings and messages may still take at this moment."""
        return _MOST_SAVED_NS - max(0, self._free_from_ns - time_ns) * _TIME_SHARE

    def _charge(self, time_ns: int, cost_ns: int) -> None:
        self._free_from_ns = max(self._free_from_ns, time_ns) + round(cost_ns / _TIME_SHARE)

    def _read(self) -> None:
        self._levels += map(_Level, self._frameworks.new_allocators())
        for level in self._levels:
            level.read()

    def _send(self) -> None:
        rows = [level.take_row() for level in self._levels]
        self._sender.send(
            "child_memory",
            "",
            self._sender.identity(),
            test_process=self._test_process,
            counters=[row for row in rows if row.least_peak_bytes or row.most_reserved_bytes],
            has_exited=self._has_exited,
            may_skip=self._may_skip,
        )
