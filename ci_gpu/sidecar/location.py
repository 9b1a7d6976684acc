"""Finds a job's directory and its samplers, when the user has not named a directory.

In CI a recording is named after the job. Elsewhere it is named after the watched process, so that any command
run by that process can find the recording by searching its own ancestors.

Several samplers may record into one directory. Each has a *control folder* with its locks and its inbox,
through which other commands reach it. `recording/live_samplers.py` shows the layout.

`mark` and `test` may run thousands of times in a job, so this module imports nothing that reads a recording.
"""

import os
import stat
from binascii import crc32
from collections.abc import Mapping, Sequence

from ci_gpu.ci.identity import job_folder, job_signature, may_be_same_job
from ci_gpu.ci.systems import scheduler_node
from ci_gpu.model.errors import UserError
from ci_gpu.recording.live_samplers import FOLDER_PREFIX, RUN_ID_VARIABLE, LiveSampler, is_live, live_samplers
from ci_gpu.settings.declarations import Settings
from ci_gpu.system import procfs

LOCAL_PREFIX = "local-"


def default_root(environ: Mapping[str, str]) -> str:
    """Returns this user's folder of recordings, creating it if needed.

    If the usual name is not a private folder of this user, a numeric suffix is added.
    """
    temporary = environ.get("TMPDIR", "")
    base = os.path.join(os.path.abspath(temporary if os.path.isdir(temporary) else "/tmp"), "ci-gpu")
    for suffix in ("", *(f"-{number}" for number in range(1, 100))):
        root = f"{base}-{os.geteuid()}{suffix}"
        try:
            os.mkdir(root, 0o700)
        except FileExistsError:
            if not _is_own_private_folder(root):
                continue
        except OSError:  # The writer will report the problem, and record in memory.
            pass
        return root
    raise UserError(f"every {base}-* folder belongs to someone else; set CI_GPU_DIR")


def _is_own_private_folder(path: str) -> bool:
    """Whether the path is a real directory that this user owns and nobody else can write to."""
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        return False
    return not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def named_directory(settings: Settings, environ: Mapping[str, str]) -> str | None:
    """Returns the directory from the settings, or else the CI job's directory, or else None."""
    if settings.directory:
        return settings.directory
    key = job_folder(environ)
    return os.path.join(default_root(environ), key) if key else None


def directory_for(watched_pid: int, settings: Settings, environ: Mapping[str, str]) -> str:
    """Returns the recording directory for a sampler that watches this process."""
    return named_directory(settings, environ) or local_directory(default_root(environ), watched_pid)


def enclosing_directory(settings: Settings, environ: Mapping[str, str]) -> str | None:
    """Returns the directory of the job that this process runs in, even if its sampler has stopped."""
    if named := named_directory(settings, environ):
        return named
    root = default_root(environ)
    candidates = [local_directory(root, process.pid) for process in procfs.ancestry(os.getppid())]
    for directory in candidates:
        if control_directory(directory, environ):
            return directory
    return next(filter(os.path.isdir, candidates), None)


def directory_to_control(settings: Settings, environ: Mapping[str, str]) -> str | None:
    """Returns the directory that `stop`, `mark` and `pause` act on.

    If the job has no live sampler, and this terminal has started exactly one live recording, that is used.
    """
    if named := named_directory(settings, environ):
        return named
    enclosing = enclosing_directory(settings, environ)
    if enclosing and control_directory(enclosing, environ):
        return enclosing
    from_this_terminal = list(filter(_has_sampler_from_this_terminal, recordings_in(default_root(environ))))
    return from_this_terminal[0] if len(from_this_terminal) == 1 else enclosing


def _has_sampler_from_this_terminal(directory: str) -> bool:
    return any(sampler.session_id == os.getsid(0) for sampler in live_samplers(directory))


def control_roots(directory: str, environ: Mapping[str, str]) -> tuple[str, str]:
    """Returns where a sampler's locks and inbox may go: the recording, and a fallback if it is read-only."""
    spare = f"control-{crc32(os.fsencode(directory)):08x}"
    return directory, os.path.join(default_root(environ), spare)


def control_folders(root: str, environ: Mapping[str, str], choices: Sequence[str] = ()) -> list[str]:
    """Returns the control folders that a new sampler may use. It takes the first that is not locked.

    `root` is one of `control_roots`. `choices` tells apart samplers of one job that chose different devices.
    """
    checksum = crc32(" ".join([*job_signature(environ), *choices]).encode())
    subfolder = os.path.join(root, f"{_folder_prefix(environ)}{checksum:08x}")
    if scheduler_node(environ):
        return [subfolder]  # A cluster's nodes may share a directory, but not its locks or an inbox.
    return [root, subfolder]


def samplers_on_this_node(root: str, environ: Mapping[str, str]) -> list[LiveSampler]:
    """Returns the live samplers in a directory, without those on a cluster's other nodes."""
    samplers = live_samplers(root)
    if not scheduler_node(environ):
        return samplers
    prefix = os.path.join(root, _folder_prefix(environ))
    return [sampler for sampler in samplers if sampler.control_dir.startswith(prefix)]


def _folder_prefix(environ: Mapping[str, str]) -> str:
    node = scheduler_node(environ)
    return f"{FOLDER_PREFIX}{crc32(node.encode()):08x}-" if node else FOLDER_PREFIX


def jobs_samplers(directory: str, environ: Mapping[str, str]) -> list[LiveSampler]:
    """Returns this job's live samplers in a directory. The sampler watching the nearest ancestor is first."""
    job = job_signature(environ)
    found = samplers_on_this_node(directory, environ)
    if not found:
        _, spare = control_roots(directory, environ)
        found = samplers_on_this_node(spare, environ)
    own = [sampler for sampler in found if may_be_same_job(job, sampler.job)]
    if len(own) < 2:
        return own  # the usual case, which saves reading the ancestors from /proc
    distances = {identity: distance for distance, identity in enumerate(own_lineage())}

    def remoteness(sampler: LiveSampler) -> tuple[int, bool, bool]:
        distance = distances.get(sampler.watched, len(distances))
        may_be_of_other_job = sampler.job != job
        is_of_other_run = sampler.run_id != environ.get(RUN_ID_VARIABLE)
        return distance, may_be_of_other_job, is_of_other_run

    return sorted(own, key=remoteness)


def own_lineage() -> list[str]:
    """Returns the `procfs.identity` of this process and of each ancestor, nearest first."""
    return list(map(procfs.identity, procfs.ancestry(os.getpid())))


def control_directory(directory: str, environ: Mapping[str, str]) -> str | None:
    """Returns the control folder of the job's live sampler, or None if there is no such sampler."""
    return next((sampler.control_dir for sampler in jobs_samplers(directory, environ)), None)


def future_control_directory(directory: str, environ: Mapping[str, str]) -> str:
    """Returns the control folder that the job's sampler will use once it has started."""
    folders = control_folders(directory, environ)
    is_root_taken = is_live(directory)
    return folders[-1] if is_root_taken else folders[0]


def recordings_in(root: str) -> list[str]:
    """Lists the folders in a root."""
    try:
        return [entry.path for entry in os.scandir(root) if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def local_directory(root: str, pid: int) -> str:
    """Returns the directory that is named after a process."""
    process = procfs.stat(pid)
    return os.path.join(root, f"{LOCAL_PREFIX}{pid}-{process.start_ticks if process else 0}")
