"""Names from `amounts` and `headline`, for the fleet's pages and the CI systems' hooks."""

from ci_gpu.report.sections.amounts import UNKNOWN, percent, shown_of, size
from ci_gpu.report.sections.headline import SIMULATED, has_problem, nothing_sampled

__all__ = ["SIMULATED", "UNKNOWN", "has_problem", "nothing_sampled", "percent", "shown_of", "size"]
