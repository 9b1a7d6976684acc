"""The limits of `ci-gpu check`, which the CI integrations also take as options."""

from typing import NamedTuple

from ci_gpu.baseline.skipped import SIZING_ADVICE, SKIPPED
from ci_gpu.gates.growth import GrowthLimit, parse_memory_limit, parse_time_limit
from ci_gpu.model.findings import FINDING_LEVELS
from ci_gpu.model.units import parse_percent, parse_share, parse_size_bytes
from ci_gpu.settings.declarations import Setting
from ci_gpu.settings.parsers import parse_finding_codes
from ci_gpu.settings.thresholds import MIN_KNOWN_SHARE


class Budget(NamedTuple):
    """What a job may use. A limit that is None is not checked."""

    max_memory_bytes: int | None = None  # on any one device
    max_test_memory_bytes: int | None = None  # the memory need of any one test
    min_utilization: float | None = None  # each device's mean utilization, in percent
    fail_on: tuple[str, ...] = ()  # the codes of the findings that fail the check
    min_coverage: float = MIN_KNOWN_SHARE  # the fraction of the time for which a figure must be known
    max_memory_growth: GrowthLimit | None = None  # against the baseline
    max_time_growth: GrowthLimit | None = None

    @property
    def growth_limits(self) -> list[GrowthLimit]:
        """The limits on growth that are set."""
        return [limit for limit in (self.max_memory_growth, self.max_time_growth) if limit]

    @property
    def uses_baseline(self) -> bool:
        """Whether a baseline, if there is one, can change the answer."""
        return bool(self.growth_limits) or any(code in (SKIPPED, *SIZING_ADVICE) for code in self.fail_on)

    @property
    def has_limits(self) -> bool:
        """Whether any limit is set.

        `min_coverage` does not count, since it only qualifies the other limits.
        """
        return self._replace(min_coverage=MIN_KNOWN_SHARE) != Budget()


# fmt: off
BUDGET_OPTIONS = (
    Setting("max-memory", "max_memory_bytes", "budget", "SIZE", parse_size_bytes,
            "fail if any device's memory goes above this"),
    Setting("max-test-memory", "max_test_memory_bytes", "budget", "SIZE", parse_size_bytes,
            "fail if any test needs more memory than this"),
    Setting("min-utilization", "min_utilization", "budget", "N", parse_percent,
            "fail if any device's mean utilization is below this percentage"),
    Setting("fail-on", "fail_on", "budget", "CODE,...", parse_finding_codes,
            f"fail on these findings, of {', '.join(FINDING_LEVELS)}"),
    Setting("min-coverage", "min_coverage", "budget", "SHARE", parse_share,
            "the share of the time for which a figure must be known", str(MIN_KNOWN_SHARE)),
    Setting("max-memory-growth", "max_memory_growth", "budget", "SIZE|PERCENT", parse_memory_limit,
            "fail if the job, a phase or a test needs this much more memory than in the baseline"),
    Setting("max-time-growth", "max_time_growth", "budget", "DURATION|PERCENT", parse_time_limit,
            "fail if the job, a phase or a test takes this much longer than in the baseline"),
)
# fmt: on
