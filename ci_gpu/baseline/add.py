"""Decides which runs may go into a baseline, and adds them."""

from collections.abc import Sequence
from typing import NamedTuple

from ci_gpu.baseline.history import Shard, recent_gpu_tests, shard_of, with_shard
from ci_gpu.baseline.identity import device_kind, job_key, why_no_baseline
from ci_gpu.baseline.skipped import has_skipped_finding, skipped_gpu_tests, skipped_ids
from ci_gpu.baseline.storage.file import Baseline
from ci_gpu.model.errors import Warn
from ci_gpu.report.types import Report


class Candidate(NamedTuple):
    """A run that is offered to a baseline."""

    label: str  # for messages
    key: str
    devices: str
    shard: Shard
    objection: str | None  # why it may not go in, in words that follow "the run"
    skipped: frozenset[str]  # the ids of tests
    has_skipped_finding: bool

    @classmethod
    def of(cls, label: str, report: Report) -> "Candidate":
        """Takes what is needed from a report, so that the report itself need not be kept."""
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
        """The job's key and the kind of device, which together name its history."""
        return self.key, self.devices


def refusals(candidates: Sequence[Candidate]) -> dict[int, str]:
    """Returns a message for each candidate that may not be added, by its place in the list.

    If one shard of a build failed, its other shards are refused too: they do not add up to a whole run.
    """
    failed_builds = {
        (candidate.key, candidate.shard.build_id)
        for candidate in candidates
        if candidate.objection and not _has_passed_on_retry(candidate, candidates)
    }
    messages = {}
    for place, candidate in enumerate(candidates):
        left_out = f"{candidate.label} is left out: the run"
        if candidate.objection:
            messages[place] = f"{left_out} {candidate.objection}"
        elif (candidate.key, candidate.shard.build_id) in failed_builds:
            messages[place] = f"{left_out} is a shard of a build that did not all pass"
    return messages


def add(baseline: Baseline, candidates: Sequence[Candidate], tell: Warn) -> int:
    """Adds runs to a baseline, and returns how many were new to it. Raises UserError.

    It tells of the runs that skipped GPU tests, which go in only in part or not at all.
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
                tell(f"{candidate.label} is left out: the run skipped its GPU tests")
                continue
            # It goes in, or a test that main skips for good would be missed for ever.
            tell(f"{candidate.label} skipped GPU tests, so only the tests that ran are kept")
            shard = shard.without_levels()
        histories[candidate.kind] = with_shard(history, shard)
        if any(kept is shard for kept in histories[candidate.kind]):
            added_count += 1
    if added_count:
        for (key, devices), shards in histories.items():
            baseline.replace(key, devices, shards)
    return added_count


def _has_passed_on_retry(failed: Candidate, candidates: Sequence[Candidate]) -> bool:
    shard = failed.shard._replace(tests={})  # it may have failed before it got to the retry's tests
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
    """Whether a test has used the GPU in any shard of the candidate's build, stored or offered."""
    # Where a report itself warns of skipped tests, all that a test seems to use is a bare context.
    offered = [
        other.shard for other in candidates if other.kind == candidate.kind and not other.has_skipped_finding
    ]
    return any(shard.uses_gpu for shard in (*history, *offered) if shard.build_id == candidate.shard.build_id)
