"""Finds the recordings that a job has made, for the commands that read them.

A local recording stores which process started it, so that the same caller's next command can find it after
the run.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_gpu.ci.identity import job_signature, may_be_same_job
from ci_gpu.host.callers import callers, is_shell
from ci_gpu.model.errors import UserError
from ci_gpu.recording.reader import Segment, open_recording, segment_paths
from ci_gpu.settings.declarations import Settings
from ci_gpu.sidecar.location import (
    LOCAL_PREFIX,
    default_root,
    enclosing_directory,
    local_directory,
    named_directory,
    own_lineage,
    recordings_in,
)
from ci_gpu.system import procfs

_CALLER_FILE = "caller"


class OwnRecordings(NamedTuple):
    """The recordings of the job that a process belongs to."""

    certain: Sequence[str] = ()
    # Recordings started by a script or program below the caller. They may belong to another job.
    doubtful: Sequence[str] = ()


class _CallerNote(NamedTuple):
    """Who started a local recording, as `note_caller` has written it."""

    callers: list[str]  # The `_caller_name` of each caller of the command that started the recording.
    ancestors: list[str]  # The `procfs.identity` of that command and of each of its ancestors.


def note_caller(directory: str) -> None:
    """Writes who started this process into a new local recording: a line of callers, and one of ancestors."""
    if os.path.basename(directory).startswith(LOCAL_PREFIX):
        with contextlib.suppress(OSError), open(os.path.join(directory, _CALLER_FILE), "w") as file:
            print(*map(_caller_name, callers(os.getpid())), file=file)
            print(*own_lineage(), file=file)


def own_recordings(settings: Settings, environ: Mapping[str, str]) -> OwnRecordings:
    """Returns this job's recordings: its directory in CI, and elsewhere those that its caller started."""
    if named := named_directory(settings, environ):
        return OwnRecordings([named])
    certain, below = _recordings_of_nearest_caller(default_root(environ))
    if not certain:
        enclosing = enclosing_directory(settings, environ)
        if enclosing is None:
            return OwnRecordings()
        certain = [enclosing]
    return OwnRecordings(certain, doubtful=[path for path in below if path not in certain])


def _recordings_of_nearest_caller(root: str) -> tuple[list[str], list[str]]:
    """Finds the nearest of this process's callers that has recordings.

    Returns two lists: the recordings that this caller started or that watch it, and all recordings started by
    any of its descendants.
    """
    notes = {path: _read_caller_note(path) for path in sorted(recordings_in(root))}
    below: list[str] = []
    # A shell may become its last command, so this process may itself be the caller.
    for caller in filter(None, [procfs.stat(os.getpid()), *callers(os.getpid())]):
        name = _caller_name(caller)
        identity = procfs.identity(caller)
        started = [path for path, note in notes.items() if name in note.callers]
        below = [path for path, note in notes.items() if identity in note.ancestors]
        if len(started) > 1 and _may_be_runner(caller.pid):
            break
        candidates = {*started, local_directory(root, caller.pid)}
        certain = [path for path in notes if path in candidates and segment_paths(path)]
        if certain or below:
            return certain, below
    return [], below


def _may_be_runner(pid: int) -> bool:
    """Whether a caller may be a runner that starts many jobs. A shell is assumed to run a single job."""
    return pid != os.getpid() and not is_shell(pid)


def recording_to_read(settings: Settings, environ: Mapping[str, str]) -> str:
    """Returns the job's latest recording, or else the user's latest.

    That fallback may be from another job, so it is suitable for display but not for gates.
    """
    if own := own_recordings(settings, environ).certain:
        latest = _latest(own) if len(own) > 1 else None
        return own[0] if latest is None else latest
    root = default_root(environ)
    latest = _latest(recordings_in(root))
    if latest is None:
        raise UserError(f"there is no recording in {root}; name one, or make one with 'ci-gpu run -- CMD'")
    return latest


def jobs_segments(path: str, settings: Settings, environ: Mapping[str, str]) -> tuple[list[Segment], bool]:
    """Returns a recording's segments, and whether they belong to this job.

    The job's directory may also contain segments from an earlier attempt or another job. Those are omitted,
    unless the directory has no other segments.
    """
    segments = open_recording(path)
    own_directory = named_directory(settings, environ)
    if not own_directory or os.path.realpath(path) != os.path.realpath(own_directory):
        return segments, True
    job = job_signature(environ)
    own = [segment for segment in segments if _may_be_of_job(segment, job)]
    return (own, True) if own else (segments, False)


def _may_be_of_job(segment: Segment, job: tuple[str, ...]) -> bool:
    run = segment.run()
    return run is None or may_be_same_job(job, run.job.signature)


def _caller_name(caller: procfs.Stat) -> str:
    """Returns a caller's identity plus our session id, as a runner may start a session for each job."""
    return f"{procfs.identity(caller)}:{os.getsid(0)}"


def _read_caller_note(directory: str) -> _CallerNote:
    content = procfs.read_file(os.path.join(directory, _CALLER_FILE))
    if content is None:
        return _CallerNote([], [])
    names, _, ancestors = content.decode(errors="replace").partition("\n")
    return _CallerNote(names.split(), ancestors.split())


def _latest(directories: Sequence[str]) -> str | None:
    """Returns the recording that was last written to."""
    existing = filter(os.path.isdir, directories)
    segments = [path for directory in existing for path in segment_paths(directory).values()]
    return os.path.dirname(max(segments, key=os.path.getmtime)) if segments else None
