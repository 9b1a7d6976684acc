"""Adds runs to a baseline."""

from collections.abc import Sequence
from typing import NamedTuple

from ci_gpu.baseline.file import Baseline
from ci_gpu.baseline.history import Shard, recent_gpu_tests, shard_of, with_shard
from ci_gpu.baseline.identity import device_kind, job_key, why_no_baseline
from ci_gpu.baseline.skipped import has_skipped_finding, skipped_gpu_tests, skipped_ids
from ci_gpu.model.errors import Warn
from ci_gpu.report.types import Report

_SPOILED = "is a shard of a build that did not all pass"


class Candidate(NamedTuple):
    """A run that is offered to a baseline."""

    label: str  # for messages
    key: str
    devices: str
    shard: Shard
    objection: str | None
    skipped: frozenset[str]  # the ids of tests
    has_skipped_finding: bool

    @classmethod
    def of(cls, label: str, report: Report) -> "Candidate":
        return cls(
            label,
            job_key(report),
            device_kind(report),
            shard_of(report),
            why_no_baseline(report),
            skipped_ids(report),
            has_skipped_finding(report),
        )


def refusals(candidates: Sequence[Candidate]) -> dict[int, str]:
    """By place. A build in which one shard failed does not add up to a whole run."""
    spoiled = {
        (each.key, each.shard.build_id)
        for each in candidates
        if each.objection and not any(_is_made_good(each, other) for other in candidates)
    }
    return {
        place: f"{each.label} is left out: the run {each.objection or _SPOILED}"
        for place, each in enumerate(candidates)
        if each.objection or (each.key, each.shard.build_id) in spoiled
    }


def _is_made_good(failed: Candidate, other: Candidate) -> bool:
    was_retried = failed.shard._replace(tests={}).is_replaced_by(other.shard)
    return was_retried and not other.objection and failed.key == other.key


def add(baseline: Baseline, candidates: Sequence[Candidate], tell: Warn) -> int:
    """Returns how many were new to it, and tells of those that set no level. Raises UserError."""
    histories: dict[tuple[str, str], list[Shard]] = {}
    added = 0
    for candidate in sorted(candidates, key=lambda each: each.shard.start):
        kind = (candidate.key, candidate.devices)
        if kind not in histories:
            histories[kind] = baseline.shards(*kind)
        shard = candidate.shard
        if _has_skipped_gpu_tests(candidate, histories[kind]):
            # Where the report itself warns, all that a test seems to use is a bare context.
            offered = [
                each.shard
                for each in candidates
                if (each.key, each.devices) == kind and not each.has_skipped_finding
            ]
            build = [each for each in (*histories[kind], *offered) if each.build_id == shard.build_id]
            if not any(each.uses_gpu for each in build):
                tell(f"{candidate.label} is left out: the run skipped its GPU tests")
                continue
            # It stays, or a test that main skips for good would be missed for ever.
            tell(f"{candidate.label} skipped GPU tests, so only the tests that ran are kept")
            shard = shard.without_levels()
        histories[kind] = with_shard(histories[kind], shard)
        added += any(each is shard for each in histories[kind])
    for (key, devices), shards in histories.items() if added else ():
        baseline.replace(key, devices, shards)
    return added


def _has_skipped_gpu_tests(candidate: Candidate, history: Sequence[Shard]) -> bool:
    if candidate.has_skipped_finding:
        return True
    if not candidate.skipped:
        return False
    earlier = recent_gpu_tests([each for each in history if each.build_id != candidate.shard.build_id])
    return bool(skipped_gpu_tests(candidate.skipped, candidate.shard.tests, map(dict.items, earlier)))
