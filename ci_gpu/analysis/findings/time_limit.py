"""The finding about a job that is about to outgrow its time limit."""

from collections.abc import Iterator

from ci_gpu.analysis.evidence import Evidence, Statement
from ci_gpu.analysis.verdict.timeout_wording import describe_limit
from ci_gpu.model.units import format_duration_ns

_NEAR_SHARE = 0.85


def near_timeout(evidence: Evidence) -> Iterator[Statement]:
    """A job that did not fail used most of its time limit."""
    if evidence.report.verdict:
        return
    for run in reversed(evidence.report.runs):
        limit = run.time_limit
        if limit is None:
            continue
        used_ns = limit.used_before_ns + run.duration_ns
        share = used_ns / limit.duration_ns
        if share > _NEAR_SHARE:
            yield Statement(
                f"The job took {format_duration_ns(used_ns)}, {share:.0%} of {describe_limit(limit)}: "
                "raise the limit or split the job, before a slower run is cut off."
            )
            return
