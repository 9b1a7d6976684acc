"""`ci_gpu.record`: samples the devices while a block of code runs."""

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
from ci_gpu.settings.declarations import SETTINGS, Settings
from ci_gpu.settings.given import resolve_settings
from ci_gpu.sidecar.client import Sampling, start_sampler
from ci_gpu.sidecar.location import control_directory, default_root, enclosing_directory, named_directory
from ci_gpu.sidecar.plan import plan_session
from ci_gpu.sidecar.watched import WatchedProcess

_ALL_GROUPS = tuple({setting.group for setting in SETTINGS})
_DESTINATION_PREFIXES = ("OTEL_EXPORTER_OTLP_", "CI_INFRA_OTEL_SPOOL_DIR")


class Run(Recording):
    """The recording that `record` yields. Inside the block, it reports what has been measured so far."""

    def __init__(self) -> None:
        super().__init__(None, read_report([]))
        self._sampling: Sampling | None = None
        # A forked child also exits the `with` block, but only this process may stop the sampler.
        self._owner_pid = os.getpid()

    def mark(self, name: str) -> None:
        """Starts a named phase and ends the previous phase."""
        name = str(name).strip()  # an untyped caller may pass an epoch's number
        if not name:
            raise Error("a phase needs a name that is not empty")
        with _warning_on_error("cannot mark the phase"):
            if self._sampling and self._sampling.is_live():
                self._sampling.send("phase", name)

    def _latest(self) -> Report:
        return read_report(self._sampling.segments()) if self._sampling else self._report

    def _start(self, settings: Settings, environ: Mapping[str, str]) -> None:
        """Starts the job's sampler.

        If the job already has a sampler, starts a second one that records but exports nothing.
        """
        if not _has_sampler(settings, environ):
            directory = named_directory(settings, environ) or _new_directory(environ)
            if self._start_in(directory, settings, environ):
                tell_withheld_credentials(settings, warn)
                return
        # The job's sampler already exports these devices' samples and watches for a stall, so turn both off.
        record_only_settings = settings._replace(endpoint=None, on_stall=None, kill_on_stall=False)
        record_only_environ = {
            name: text for name, text in environ.items() if not name.startswith(_DESTINATION_PREFIXES)
        }
        self._start_in(_new_directory(environ), record_only_settings, record_only_environ)

    def _start_in(self, directory: str, settings: Settings, environ: Mapping[str, str]) -> bool:
        """Starts a sampler that exits no later than this process.

        Returns False if the job already has a sampler in `directory`.
        """
        plan = plan_session(directory, settings, environ, WatchedProcess.find(os.getpid()))
        sampling = start_sampler(plan, warn, first_sample_s=timeouts.FIRST_SAMPLE_IN_API_S)
        if sampling.sidecar:
            self._sampling = sampling
            self.path = directory
        return sampling.sidecar is not None

    def _stop(self) -> None:
        sampling = self._sampling
        self._sampling = None
        if sampling is None:
            return
        assert sampling.sidecar, "only a sampler of its own is kept"
        if os.getpid() == self._owner_pid:
            has_finished = sampling.sidecar.terminate()
            if not has_finished:
                warn(f"the sampler did not finish; {sampling.directory} has what it recorded")
        self._report = read_report(sampling.segments())


@contextlib.contextmanager
def record(*, path: str | os.PathLike[str] | None = None, interval_s: float | None = None) -> Iterator[Run]:
    """Samples the job's devices while the `with` block runs.

    `path` and `interval_s` override CI_GPU_DIR and CI_GPU_INTERVAL. Only an invalid argument raises `Error`.
    Any other failure is logged to the `ci_gpu` logger, and the block still runs.
    """
    environ = dict(os.environ)
    flags = {
        "directory": os.fspath(path or ""),
        "interval_s": None if interval_s is None else str(interval_s),
    }
    # Validate the arguments separately first: an invalid argument raises, but an invalid variable only warns.
    resolve_settings(
        {}, flags, _ALL_GROUPS, lambda message: refuse(message.replace("--interval", "interval_s"))
    )
    settings = resolve_settings(environ, flags, _ALL_GROUPS, warn)
    run = Run()
    try:
        if not settings.disabled:
            with _warning_on_error("cannot sample"):
                run._start(settings, environ)
        yield run
    finally:
        with _warning_on_error("cannot finish the recording"):
            run._stop()


def _has_sampler(settings: Settings, environ: Mapping[str, str]) -> bool:
    directory = enclosing_directory(settings, environ)
    return bool(directory and control_directory(directory, environ))


def _new_directory(environ: Mapping[str, str]) -> str:
    return tempfile.mkdtemp(prefix="python-", dir=default_root(environ))


@contextlib.contextmanager
def _warning_on_error(what: str) -> Iterator[None]:
    """Turns an expected error in the block into a warning that begins with `what`."""
    try:
        yield
    except (UserError, OSError) as error:
        warn(f"{what}: {error}")
