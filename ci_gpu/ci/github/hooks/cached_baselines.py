"""Keeps each job's baseline in GitHub's cache."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ci_gpu.baseline.add import Candidate, add
from ci_gpu.baseline.identity import job_key
from ci_gpu.baseline.storage.file import FETCH_ERROR_SUFFIX, FORMAT, KIND, Baseline
from ci_gpu.baseline.summary import BaselineComparison
from ci_gpu.ci.github.hooks.cache_client import GithubCache
from ci_gpu.ci.github.hooks.runner import RESTORED_ENDING
from ci_gpu.ci.identity import identify_job
from ci_gpu.ci.integration.baselines import BaselineFile, tell
from ci_gpu.ci.integration.options import option
from ci_gpu.command.invocation import Invocation
from ci_gpu.model.errors import UserError
from ci_gpu.report.types import Report

CANNOT_RESTORE = "cannot restore the baseline"
_NAME_IN_MESSAGES = "in the cache"


class CachedBaselines:
    """A `BaselineStore` in GitHub's cache. Each baseline is restored to a file that later steps can read."""

    def __init__(self, call: Invocation) -> None:
        self._call = call
        job = identify_job(call.environ, name=option(call, "job-name"))
        self.own_key = job.key or ""

    def restored_path(self, key: str) -> str:
        """Returns the file to which a job's baseline is restored. It is the same in every step."""
        folder = self._call.environ.get("RUNNER_TEMP") or tempfile.gettempdir()
        return os.path.join(folder, _entry_prefix(key).rstrip("-") + RESTORED_ENDING)

    def restore(self, key: str) -> None:
        """Downloads a job's baseline, if there is one, to `restored_path`. Raises UserError or OSError."""
        path = Path(self.restored_path(key))
        problem_note = Path(f"{path}{FETCH_ERROR_SUFFIX}")  # tells a later step why the file is missing
        path.unlink(missing_ok=True)
        problem_note.unlink(missing_ok=True)
        try:
            data = self._newest_entry(key)
            if data is not None:
                path.write_bytes(data)
        except (UserError, OSError) as error:
            path.unlink(missing_ok=True)
            problem_note.write_text(f"{CANNOT_RESTORE}: {error}", errors="replace")
            raise

    def compare(self, reports: Sequence[Report], *, is_whole_build: bool = False) -> BaselineComparison:
        """Compares the reports with the restored baseline.

        If the file is missing, it queries the cache again, because only the cache can confirm that there is
        no baseline.
        """
        key = job_key(reports[0]) if is_whole_build else self.own_key
        path = self.restored_path(key)
        try:
            if is_whole_build or not os.path.exists(path):
                self.restore(key)
        except (UserError, OSError) as error:
            return BaselineComparison(None, f"{CANNOT_RESTORE}: {error}")
        return BaselineFile(path).compare(reports, is_whole_build=is_whole_build)

    def add(self, key: str, runs: Sequence[Candidate]) -> int:
        """Adds runs to the newest entry in the cache, and saves the result as a new entry.

        The newest entry is downloaded again, since another build may have saved one in the meantime. If the
        download fails, nothing is saved, because the new entry would hide the job's history.
        """
        cache = self._cache(FORMAT)
        if not cache.is_writable:
            tell("not saved, as the cache is read-only for this job")
            return 0
        data = self._newest_entry(key) if cache.is_readable else None
        try:
            baseline = Baseline.parse(_NAME_IN_MESSAGES, data) if data else Baseline(_NAME_IN_MESSAGES)
            added_count = add(baseline, runs, tell)  # some damage is detected here rather than by `parse`
        except UserError:
            self._call.warn("the baseline in the cache is damaged; a new one begins with this run")
            baseline = Baseline(_NAME_IN_MESSAGES)
            added_count = add(baseline, runs, tell)
        if added_count:
            cache.save(_entry_prefix(key), baseline.to_bytes())
        return added_count

    def _newest_entry(self, key: str) -> bytes | None:
        """Downloads a job's baseline.

        Falls back to earlier file formats if the current format has no entry.
        """
        for file_format in range(FORMAT, 0, -1):
            data = self._cache(file_format).restore(_entry_prefix(key))
            if data is not None:
                return data
        return None

    def _cache(self, file_format: int) -> GithubCache:
        """Returns the cache for one file format.

        Formats are kept apart so that old releases never read new files.
        """
        return GithubCache(self._call.environ, version=f"{KIND} {file_format}")


def _entry_prefix(key: str) -> str:
    """Returns the prefix of a job's cache keys.

    The job's key is hashed, since cache keys cannot have commas.
    """
    return f"ci-gpu-baseline-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:32]}-"
