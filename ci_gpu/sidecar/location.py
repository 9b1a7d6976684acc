"""Where a job's recording is, when nobody has said.

In CI it is named after the job. Elsewhere it is named after the watched process, so that any command
which that process runs can find it among its own ancestors. Such a recording also says who started it,
so that the caller's next command can find it once it has ended.
"""

import contextlib
import os
import stat
from binascii import crc32
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_gpu.ci.identity import job_folder, job_signature, may_be_same_job
from ci_gpu.host.callers import callers, is_shell
from ci_gpu.model.errors import UserError
from ci_gpu.recording.live_samplers import FOLDER_PREFIX, LiveSampler, is_live, live_samplers
from ci_gpu.recording.reader import Segment, open_recording, segment_paths
from ci_gpu.settings.declarations import Settings
from ci_gpu.system import procfs

_LOCAL = "local-"
_CALLER_FILE = "caller"


class OwnRecordings(NamedTuple):
    """The recordings of the job that a process belongs to."""

    certain: Sequence[str] = ()
    doubtful: Sequence[str] = ()  # from a script or program below the caller, which may be another job


def default_root(environ: Mapping[str, str]) -> str:
    """This user's folder of recordings. A name that someone else has taken is passed over."""
    temporary = environ.get("TMPDIR", "")
    base = os.path.join(os.path.abspath(temporary if os.path.isdir(temporary) else "/tmp"), "ci-gpu")
    for suffix in ("", *(f"-{number}" for number in range(1, 100))):
        root = f"{base}-{os.geteuid()}{suffix}"
        try:
            os.mkdir(root, 0o700)
        except FileExistsError:
            found = os.lstat(root)
            if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
                continue
        except OSError:  # the writer says so, and goes on in memory
            pass
        return root
    raise UserError(f"every {base}-* folder belongs to someone else; set CI_GPU_DIR")


def named_directory(settings: Settings, environ: Mapping[str, str]) -> str | None:
    """The directory that the setting or the CI job gives."""
    if settings.directory:
        return settings.directory
    key = job_folder(environ)
    return os.path.join(default_root(environ), key) if key else None


def directory_for(watched_pid: int, settings: Settings, environ: Mapping[str, str]) -> str:
    """Where a sampler that watches this process records."""
    return named_directory(settings, environ) or _local_directory(default_root(environ), watched_pid)


def enclosing_directory(settings: Settings, environ: Mapping[str, str]) -> str | None:
    """The directory of the job that this process runs in, whether or not its sampler lives."""
    if named := named_directory(settings, environ):
        return named
    root = default_root(environ)
    candidates = [_local_directory(root, process.pid) for process in procfs.ancestry(os.getppid())]
    live = (directory for directory in candidates if control_directory(directory, environ))
    return next(live, None) or next(filter(os.path.isdir, candidates), None)


def directory_to_control(settings: Settings, environ: Mapping[str, str]) -> str | None:
    """For stop, mark and pause. Failing the job's own, the one sampler that this terminal started."""
    enclosing = enclosing_directory(settings, environ)
    if named_directory(settings, environ) or (enclosing and control_directory(enclosing, environ)):
        return enclosing
    recordings = recordings_in(default_root(environ))
    ours = [path for path in recordings if any(s.session_id == os.getsid(0) for s in live_samplers(path))]
    return ours[0] if len(ours) == 1 else enclosing


def note_caller(directory: str) -> None:
    """Writes who started this process into a new local recording: a line of callers, and one of ancestors."""
    if os.path.basename(directory).startswith(_LOCAL):
        with contextlib.suppress(OSError), open(os.path.join(directory, _CALLER_FILE), "w") as file:
            print(*map(_caller_name, callers(os.getpid())), file=file)
            print(*own_lineage(), file=file)


def own_recordings(settings: Settings, environ: Mapping[str, str]) -> OwnRecordings:
    """The job's directory, or else all that the nearest of this process's callers to have any has started."""
    if named := named_directory(settings, environ):
        return OwnRecordings([named])
    root = default_root(environ)
    notes = {path: _read_callers(path) for path in sorted(recordings_in(root))}
    below: list[str] = []
    # A shell may become its last command, so this process may itself be the caller.
    for caller in filter(None, [procfs.stat(os.getpid()), *callers(os.getpid())]):
        name = _caller_name(caller)
        identity = procfs.identity(caller)
        started = [path for path, (names, _) in notes.items() if name in names]
        below = [path for path, (_, ancestors) in notes.items() if identity in ancestors]
        # A shell is one job. Any other program may be a runner, which starts the steps of many.
        if len(started) > 1 and caller.pid != os.getpid() and not is_shell(caller.pid):
            break
        watching = _local_directory(root, caller.pid)
        certain = [path for path in notes if path in (*started, watching) and segment_paths(path)]
        if certain:
            return OwnRecordings(certain, [path for path in below if path not in certain])
        if below:
            break
    enclosing = enclosing_directory(settings, environ)
    if enclosing is None:
        return OwnRecordings()
    return OwnRecordings([enclosing], [path for path in below if path != enclosing])


def recording_to_read(settings: Settings, environ: Mapping[str, str]) -> str:
    """The job's latest recording, or else the user's, which is good enough to show but not to judge."""
    if own := own_recordings(settings, environ).certain:
        return own[0] if len(own) == 1 else _latest(own) or own[0]
    root = default_root(environ)
    latest = _latest(recordings_in(root))
    if latest is None:
        raise UserError(f"there is no recording in {root}; name one, or make one with 'ci-gpu run -- CMD'")
    return latest


def jobs_segments(path: str, settings: Settings, environ: Mapping[str, str]) -> tuple[list[Segment], bool]:
    """A recording's segments, and whether they are this job's own.

    The job's directory may also have an earlier attempt's, or a neighbour's. They are left out, unless
    they are all that it has.
    """
    segments = open_recording(path)
    own_directory = named_directory(settings, environ)
    if not own_directory or os.path.realpath(path) != os.path.realpath(own_directory):
        return segments, True
    job = job_signature(environ)
    own = [s for s in segments if (run := s.run()) is None or may_be_same_job(job, run.job.signature)]
    return own or segments, bool(own)


def control_roots(directory: str, environ: Mapping[str, str]) -> tuple[str, str]:
    """Where a sampler keeps its locks and inbox: in the recording, or a spare if that cannot be written."""
    spare = f"control-{crc32(os.fsencode(directory)):08x}"
    return directory, os.path.join(default_root(environ), spare)


def further_control(root: str, job: Sequence[str], choices: Sequence[str] = ()) -> str:
    """The folder for a sampler that finds the root taken."""
    return os.path.join(root, f"{FOLDER_PREFIX}{crc32(' '.join([*job, *choices]).encode()):08x}")


def jobs_samplers(directory: str, environ: Mapping[str, str]) -> list[LiveSampler]:
    """The live ones that are not another job's, the one that watches the nearest ancestor first."""
    job = job_signature(environ)
    found = live_samplers(directory) or live_samplers(control_roots(directory, environ)[1])
    own = [sampler for sampler in found if may_be_same_job(job, sampler.job)]
    if len(own) > 1:
        places = {identity: place for place, identity in enumerate(own_lineage())}
        own.sort(key=lambda sampler: (places.get(sampler.watched, len(places)), sampler.job != job))
    return own


def own_lineage() -> list[str]:
    return list(map(procfs.identity, procfs.ancestry(os.getpid())))


def control_directory(directory: str, environ: Mapping[str, str]) -> str | None:
    """Where the job's live sampler listens, or None if it has none."""
    return next((sampler.control for sampler in jobs_samplers(directory, environ)), None)


def future_control_directory(directory: str, environ: Mapping[str, str]) -> str:
    """Where a sampler that the job is only starting will listen."""
    return further_control(directory, job_signature(environ)) if is_live(directory) else directory


def recordings_in(root: str) -> list[str]:
    try:
        return [entry.path for entry in os.scandir(root) if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def _local_directory(root: str, pid: int) -> str:
    process = procfs.stat(pid)
    return os.path.join(root, f"{_LOCAL}{pid}-{process.start_ticks if process else 0}")


def _caller_name(caller: procfs.Stat) -> str:
    """Jobs that a runner has put into sessions of their own are told apart by those."""
    return f"{procfs.identity(caller)}:{os.getsid(0)}"


def _read_callers(directory: str) -> tuple[list[str], list[str]]:
    """The callers and the ancestors that `note_caller` has written."""
    text = (procfs.read_file(os.path.join(directory, _CALLER_FILE)) or b"").decode(errors="replace")
    names, _, ancestors = text.partition("\n")
    return names.split(), ancestors.split()


def _latest(directories: Sequence[str]) -> str | None:
    """The recording that was last written to."""
    existing = filter(os.path.isdir, directories)
    segments = [path for directory in existing for path in segment_paths(directory).values()]
    return os.path.dirname(max(segments, key=os.path.getmtime)) if segments else None
