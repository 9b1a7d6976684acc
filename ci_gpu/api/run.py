"""Records a block of code."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping

from ci_gpu.api.results import Recording, read_report
from ci_gpu.api.values import Error
from ci_gpu.api.warnings import refuse, warn
from ci_gpu.export.transport.endpoint import tell_withheld_credentials
from ci_gpu.model.errors import UserError
from ci_gpu.report.types import Report
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import SETTINGS, Settings, resolve_settings
from ci_gpu.sidecar.client import Sampling, start_sampler
from ci_gpu.sidecar.location import control_directory, default_root, enclosing_directory, named_directory
from ci_gpu.sidecar.plan import plan_session
from ci_gpu.sidecar.watched import WatchedProcess

_GROUPS = tuple({setting.group for setting in SETTINGS})
_DESTINATIONS = ("OTEL_EXPORTER_OTLP_", "CI_INFRA_OTEL_SPOOL_DIR")


class Run(Recording):
    """What `record` yields. Inside the block its figures are those so far."""

    def __init__(self) -> None:
        super().__init__(None, read_report([]))
        self._sampling: Sampling | None = None
        self._owner_pid = os.getpid()  # a fork of the program leaves the block too

    def mark(self, name: str) -> None:
        """Begins a named phase, and ends the one before."""
        name = str(name).strip()  # an untyped caller may pass an epoch's number
        if not name:
            raise Error("a phase needs a name that is not empty")
        with _surviving("cannot mark the phase"):
            if self._sampling and self._sampling.is_live():
                self._sampling.send("phase", name)

    def _latest(self) -> Report:
        return read_report(self._sampling.segments()) if self._sampling else self._report

    def _start(self, settings: Settings, environ: Mapping[str, str]) -> None:
        jobs_own = enclosing_directory(settings, environ)
        if not (jobs_own and control_directory(jobs_own, environ)):
            directory = named_directory(settings, environ) or _new_directory(environ)
            if self._start_in(directory, settings, environ):
                tell_withheld_credentials(settings, warn)
                return
        # Beside the job's sampler, which already sends these devices' samples and watches for a stall.
        quiet = {name: text for name, text in environ.items() if not name.startswith(_DESTINATIONS)}
        self._start_in(_new_directory(environ), settings._replace(endpoint=None, on_stall=None), quiet)

    def _start_in(self, directory: str, settings: Settings, environ: Mapping[str, str]) -> bool:
        """False if the job has another sampler there. This one ends with the program, if not before."""
        plan = plan_session(directory, settings, environ, WatchedProcess.find(os.getpid()))
        sampling = start_sampler(plan, warn, first_sample_s=timeouts.FIRST_SAMPLE_IN_API_S)
        if sampling.sidecar:
            self._sampling = sampling
            self.path = directory
        return sampling.sidecar is not None

    def _stop(self) -> None:
        sampling = self._sampling
        self._sampling = None
        if sampling and sampling.sidecar:
            if os.getpid() == self._owner_pid and not sampling.sidecar.terminate():
                warn(f"the sampler did not finish; {sampling.directory} has what it recorded")
            self._report = read_report(sampling.segments())


@contextlib.contextmanager
def record(*, path: str | os.PathLike[str] | None = None, interval_s: float | None = None) -> Iterator[Run]:
    """Samples the job's devices while the block runs. The arguments stand for CI_GPU_DIR and CI_GPU_INTERVAL.

    Only a bad argument raises. Any other failure goes to the logger `ci_gpu`, and the block runs regardless.
    """
    environ = dict(os.environ)
    flags = {
        "directory": os.fspath(path or ""),
        "interval_s": None if interval_s is None else str(interval_s),
    }
    resolve_settings({}, flags, _GROUPS, lambda message: refuse(message.replace("--interval", "interval_s")))
    settings = resolve_settings(environ, flags, _GROUPS, warn)
    run = Run()
    try:
        if not settings.disabled:
            with _surviving("cannot sample"):
                run._start(settings, environ)
        yield run
    finally:
        with _surviving("cannot finish the recording"):
            run._stop()


def _new_directory(environ: Mapping[str, str]) -> str:
    return tempfile.mkdtemp(prefix="python-", dir=default_root(environ))


@contextlib.contextmanager
def _surviving(what: str) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        warn(f"{what}: {error}")
