"""Where an integration keeps a job's baseline: in GitHub's cache, or in the file that the user names."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ci_gpu.baseline.add import Candidate, add, refusals
from ci_gpu.baseline.file import FORMAT, KIND, PROBLEM_ENDING, Baseline, changing
from ci_gpu.baseline.identity import job_key
from ci_gpu.baseline.summary import Against, against_file
from ci_gpu.ci.github.cache import GithubCache
from ci_gpu.ci.identity import is_default_branch
from ci_gpu.cli.common import Invocation
from ci_gpu.cli.hooks.job import RESTORED_ENDING, is_cached, is_on, option, own_key
from ci_gpu.model.errors import UserError
from ci_gpu.report.names import count
from ci_gpu.report.types import Report

NO_BASELINE_YET = "there is no baseline yet; a passing run of the default branch makes one"
CANNOT_RESTORE = "cannot restore the baseline"


def restored_path(call: Invocation, key: str) -> str:
    """Each step of a job comes to the same."""
    return os.path.join(
        call.environ.get("RUNNER_TEMP") or tempfile.gettempdir(), _prefix(key).rstrip("-") + RESTORED_ENDING
    )


def restore(call: Invocation, key: str) -> None:
    """Fetches the job's baseline to `restored_path`, if it has one. Raises UserError or OSError."""
    path = Path(restored_path(call, key))
    path.unlink(missing_ok=True)
    note = Path(f"{path}{PROBLEM_ENDING}")
    note.unlink(missing_ok=True)
    try:
        data = _newest_entry(call, key)
        if data is not None:
            path.write_bytes(data)
    except (UserError, OSError) as error:
        path.unlink(missing_ok=True)
        note.write_text(f"{CANNOT_RESTORE}: {error}", errors="replace")  # for a later step that reads it
        raise


def compare(call: Invocation, reports: Sequence[Report], *, is_whole_build: bool = False) -> Against:
    """Sets a job against its baseline. Only the cache itself can say that it has none."""
    path = call.settings.baseline or ""
    if is_cached(call):
        key = job_key(reports[0]) if is_whole_build else own_key(call)
        path = restored_path(call, key)
        try:
            if is_whole_build or not os.path.exists(path):
                restore(call, key)
        except (UserError, OSError) as error:
            return Against(None, f"{CANNOT_RESTORE}: {error}")
    against = against_file(reports, path, is_whole_build=is_whole_build)
    return against._replace(problem=NO_BASELINE_YET) if against.is_missing else against


def save(call: Invocation, reports: Sequence[Report]) -> None:
    """Only what has passed on the default branch."""
    is_wanted = is_on(call, "save-baseline") if option(call, "save-baseline") else True
    if (
        not (call.settings.baseline or is_cached(call))
        or not is_wanted
        or not is_default_branch(call.environ)
    ):
        return
    candidates = [Candidate.of(report.job.key or "the job", report) for report in reports]
    refused = refusals(candidates)
    for message in refused.values():
        _tell(message)
    accepted = [each for place, each in enumerate(candidates) if place not in refused]
    for key in dict.fromkeys(each.key for each in accepted):
        with call.surviving("cannot save the baseline"):
            runs = [each for each in accepted if each.key == key]
            if added := _save_in_cache(call, key, runs) if is_cached(call) else _save_in_file(call, runs):
                _tell(f"saved {count(added, 'run')}")


def _tell(message: str) -> None:
    print(f"ci-gpu: baseline: {message}", flush=True)


def _save_in_file(call: Invocation, runs: Sequence[Candidate]) -> int:
    with changing(call.settings.baseline or "") as baseline:
        return add(baseline, runs, _tell)


def _save_in_cache(call: Invocation, key: str, runs: Sequence[Candidate]) -> int:
    """Onto the newest entry, as another build may have saved meanwhile. Without that, nothing is saved."""
    cache = _cache(call)
    baseline = Baseline("in the cache")
    if not cache.is_writable:
        _tell("not saved, as the cache is read-only for this job")
        return 0
    data = _newest_entry(call, key) if cache.is_readable else None
    try:
        added = add(baseline := Baseline.parse(baseline.name, data) if data else baseline, runs, _tell)
    except UserError:
        call.warn("the baseline in the cache is damaged; a new one begins with this run")
        added = add(baseline := Baseline(baseline.name), runs, _tell)
    if added:
        cache.save(_prefix(key), baseline.to_bytes())
    return added


def _newest_entry(call: Invocation, key: str) -> bytes | None:
    """Until this release has saved one, it goes on from that of an earlier format."""
    for file_format in range(FORMAT, 0, -1):
        data = _cache(call, file_format).restore(_prefix(key))
        if data is not None:
            return data
    return None


def _cache(call: Invocation, file_format: int = FORMAT) -> GithubCache:
    return GithubCache(call.environ, f"{KIND} {file_format}")  # a release never meets a later format


def _prefix(key: str) -> str:
    """A job's key may have commas, which the cache's may not."""
    return f"ci-gpu-baseline-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:32]}-"
