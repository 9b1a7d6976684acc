"""Writes each of a run's records to the recording, and then passes it to the live listeners."""

from collections import deque
from collections.abc import Callable

from ci_gpu.ci.identity import identify_job, trace_parent
from ci_gpu.export.options import wire_options
from ci_gpu.inprocess.redaction import Redactor
from ci_gpu.model.errors import Warn
from ci_gpu.model.records import Alert, End, Failure, Mark, Note, PythonProcess, Record, RunStart
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.writer import LiveSegment
from ci_gpu.sidecar.plan import SessionPlan
from ci_gpu.sidecar.time_limit import find_time_limit
from ci_gpu.system.clock import Clock
from ci_gpu.system.messages import say
from ci_gpu.version import __version__

_MAX_WARNINGS = 50


class Recorder:
    """Writes a run's records and warnings, redacting the secrets that the sidecar knows.

    A later CI step may have other secrets, so each of the job's processes also redacts the names it sends.
    """

    def __init__(self, plan: SessionPlan, clock: Clock, tell_user: Warn) -> None:
        self._redactor = Redactor(plan.environ)
        self.listeners: list[Callable[[Record], None]] = []
        self.warnings: set[str] = set()
        self._clock = clock
        self._ignored_codes = plan.settings.ignore
        self._tell_user = tell_user
        self._notes: deque[str] = deque()
        self.segment = LiveSegment(plan.directory, self.warn)

    def warn(self, message: str) -> None:
        """Shows each distinct warning once, and queues it for `record_notes`. Any thread may call it."""
        message = self._redactor.redact(message)
        if message not in self.warnings and len(self.warnings) < _MAX_WARNINGS:
            self.warnings.add(message)
            self._notes.append(message)
            self._tell_user(message)

    def add(self, record: Record, *, more_follow: bool = False) -> None:
        """Redacts and writes a record, and then passes it to each listener.

        With `more_follow`, the write may be deferred until the next record or the segment's `flush`.
        """
        if type(record) is End:
            self.record_notes()
        elif type(record) is Mark:
            redact = self._redactor.redact if record.kind == "phase" else self._redactor.redact_test_id
            name = redact(record.name)
            if name != record.name:  # A copy of each mark would be a tenth of its cost.
                record = record._replace(name=name)
        elif type(record) is Failure or type(record) is PythonProcess:
            record = record._replace(test=self._redactor.redact_test_id(record.test))
        self.segment.append(record, more_follow=more_follow)
        for listener in self.listeners:
            listener(record)

    def alert(self, alert: Alert) -> None:
        """Records an alert and prints it, unless the user ignores its finding."""
        if alert.code not in self._ignored_codes:
            self.add(alert)
            say(f"{alert.code}: {alert.message}")

    def redact_name(self, name: str) -> str:
        """Redacts the name of a file, a function or a process. Any thread may call it."""
        return self._redactor.redact_name(name)

    def record_notes(self) -> None:
        """Records the warnings that have been given since the last call."""
        while self._notes:
            self.add(Note(self._clock.now_ns(), self._notes.popleft()))


def describe_run(plan: SessionPlan, now_ns: int, warn: Warn) -> RunStart:
    """Makes a run's first record."""
    settings = plan.settings
    environ = plan.environ
    return RunStart(
        time_ns=now_ns,
        run_id=plan.sampler.run_id,
        interval_ns=round(settings.interval_s * NS_PER_S),
        job=identify_job(environ, name=settings.job_name),
        parent=trace_parent(environ, settings.parent, warn),
        wire=wire_options(settings, environ, warn),
        simulated="simulated" in settings.sources,
        version=__version__,
        stall_after_ns=round(settings.stall_after_s * NS_PER_S) if settings.stall_after_s else None,
        ignored_findings=settings.ignore,
        time_limit=find_time_limit(plan, now_ns),
    )
