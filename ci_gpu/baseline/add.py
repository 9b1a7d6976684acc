"""Decides which runs qualify for a baseline, and adds them."""

from collections.abc import Sequence
from typing import NamedTuple

from ci_gpu.baseline.history import Shard, recent_gpu_tests, shard_of, with_shard
from ci_gpu.baseline.identity import device_kind, job_key, why_no_baseline
from ci_gpu.baseline.skipped import has_skipped_finding, skipped_gpu_tests, skipped_ids
from ci_gpu.baseline.storage.file import Baseline
from ci_gpu.model.errors import Warn
from ci_gpu.report.types import Report


class Candidate(NamedTuple):
    """A run that is proposed for adding to a baseline."""

    label: str  # Names the run in messages.
    key: str  # The job key.
    devices: str  # The kind of device.
    shard: Shard
    objection: str | None  # Why the run does not qualify, worded to follow "the run". None if it qualifies.
    skipped: frozenset[str]  # The ids of the skipped tests.
    has_skipped_finding: bool

    @classmethod
    def of(cls, label: str, report: Report) -> "Candidate":
        """Makes a candidate from a report, copying only what is needed so that the report can be freed."""
        return cls(
            label=label,
            key=job_key(report),
            devices=device_kind(report),
            shard=shard_of(report),
            objection=why_no_baseline(report),
            skipped=skipped_ids(report),
            has_skipped_finding=has_skipped_finding(report),
        )

    @property
    def kind(self) -> tuple[str, str]:
        """The job key and the kind of device, which together identify a history in the baseline."""
        return self.key, self.devices


def rejections(candidates: Sequence[Candidate]) -> dict[int, str]:
    """Returns a message for each candidate that must not be added, keyed by index in `candidates`.

    If one shard of a build failed, the build's other shards are rejected too, because the run is incomplete.
    """
    failed_builds = {
        (candidate.key, candidate.shard.build_id)
        for candidate in candidates
        if candidate.objection and not _has_passed_on_retry(candidate, candidates)
    }
    messages = {}
    for index, candidate in enumerate(candidates):
        left_out = f"{candidate.label} is left out: the run"
        if candidate.objection:
            messages[index] = f"{left_out} {candidate.objection}"
        elif (candidate.key, candidate.shard.build_id) in failed_builds:
            messages[index] = f"{left_out} is a shard of a build that did not all pass"
    return messages


def add(baseline: Baseline, candidates: Sequence[Candidate], warn: Warn) -> int:
    """Adds runs to a baseline, and returns how many of them were new.

    A run that skipped GPU tests is added only in part or not at all, and `warn` is called to say so. Raises
    UserError if a history is damaged or too large.
    """
    histories: dict[tuple[str, str], list[Shard]] = {}
    added_count = 0
    for candidate in sorted(candidates, key=lambda candidate: candidate.shard.start):
        if candidate.kind not in histories:
            histories[candidate.kind] = baseline.shards(*candidate.kind)
        history = histories[candidate.kind]
        shard = candidate.shard
        if _has_skipped_gpu_tests(candidate, history):
            if not _build_has_used_gpu(candidate, candidates, history):
                warn(f"{candidate.label} is left out: the run skipped its GPU tests")
                continue
            # Add the run anyway. Otherwise a test that main skips permanently would be reported as skipped
            # forever.
            warn(f"{candidate.label} skipped GPU tests, so only the tests that ran are kept")
            shard = shard.without_totals()
        histories[candidate.kind] = with_shard(history, shard)
        if any(kept is shard for kept in histories[candidate.kind]):
            added_count += 1
    if added_count:
        for (key, devices), shards in histories.items():
            baseline.replace(key, devices, shards)
    return added_count


def _has_passed_on_retry(failed: Candidate, candidates: Sequence[Candidate]) -> bool:
    # Ignore the tests when matching attempts, since the failed attempt may not have reached the retry's
    # tests.
    shard = failed.shard._replace(tests={})
    passed = [other for other in candidates if other.key == failed.key and not other.objection]
    return any(shard.is_replaced_by(other.shard) for other in passed)


def _has_skipped_gpu_tests(candidate: Candidate, history: Sequence[Shard]) -> bool:
    if candidate.has_skipped_finding:
        return True
    if not candidate.skipped:
        return False
    other_builds = [shard for shard in history if shard.build_id != candidate.shard.build_id]
    return bool(skipped_gpu_tests(candidate.skipped, candidate.shard.tests, recent_gpu_tests(other_builds)))


def _build_has_used_gpu(
    candidate: Candidate, candidates: Sequence[Candidate], history: Sequence[Shard]
) -> bool:
    """Whether a test used the GPU in any shard of the candidate's build, whether stored or proposed."""
    # Ignore reports that warn of skipped GPU tests. Their apparent GPU use is only an empty CUDA context.
    offered = [
        other.shard for other in candidates if other.kind == candidate.kind and not other.has_skipped_finding
    ]
    return any(shard.uses_gpu for shard in (*history, *offered) if shard.build_id == candidate.shard.build_id)
