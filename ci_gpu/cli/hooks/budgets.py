"""Holds a job, or all the jobs of a build, to the budget among an integration's options."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ci_gpu.baseline.comparison import all_gpu_tests_skipped
from ci_gpu.baseline.identity import job_key
from ci_gpu.baseline.summary import Against
from ci_gpu.cli.common import Invocation
from ci_gpu.cli.gate import BAD_USAGE
from ci_gpu.cli.hooks.job import is_cached, option
from ci_gpu.gates.answer import Objection, Result, decide, in_one_line, unknown
from ci_gpu.gates.budget import BUDGET_OPTIONS, Budget
from ci_gpu.gates.check import NEEDS_A_BASELINE, WITHIN_BUDGET, check
from ci_gpu.model.errors import UserError
from ci_gpu.report.formats.markdown_text import sentence
from ci_gpu.report.names import quoted
from ci_gpu.report.types import Report

if TYPE_CHECKING:
    from ci_gpu.cli.hooks.ending import Ending
    from ci_gpu.fleet.overview import Overview


class Checked(NamedTuple):
    """The answer to a job's budget."""

    status: int  # as `ci-gpu check` would end
    reason: str
    fails_beyond_growth: bool = True
    lacks_baseline: bool = False  # growth was not checked, which fails no job's first run

    @property
    def title(self) -> str:
        if self.status == Result.NO:
            return "Budget exceeded"
        if self.status != Result.YES:
            return "Budget not checked"
        return "Growth not checked" if self.lacks_baseline else "Budget met"

    def markdown(self) -> str:
        """The answer as a line of the job's page."""
        return f"**{self.title}:** {sentence(self.reason[:1000])}\n"


def check_budget(call: Invocation, ending: "Ending | None") -> Checked | None:
    """None if no budget is set."""
    if not isinstance(budget := _budget(call), Budget):
        return budget
    if not ending:
        return Checked(Result.UNKNOWN, "there is no recording")
    report = ending.own_report
    unchecked = _why_unchecked(budget, ending.against)
    result, reason, _ = decide(_objections([report], budget, ending.against), unchecked or WITHIN_BUDGET)
    prefix = "SIMULATED devices: " if report.simulated else ""
    return Checked(result, prefix + reason, bool(result and check(report, budget)), bool(unchecked))


def check_build(call: Invocation, page: "Overview") -> Checked | None:
    """None if no budget is set."""
    if not isinstance(budget := _budget(call), Budget):
        return budget
    objections = [unknown(f"a report was left out: {why}") for why in page.collected.skipped]
    unchecked = []
    for shards, against in page.groups:
        prefix = f"in {quoted(job_key(shards[0]))}, "
        found = _objections(shards, budget, against)
        objections += [each._replace(message=prefix + each.message) for each in found]
        if why := _why_unchecked(budget, against):
            unchecked.append(unknown(prefix + why))
    result, reason, _ = decide(objections, in_one_line(unchecked) or WITHIN_BUDGET)
    return Checked(result, reason, lacks_baseline=bool(unchecked))


def budget_status(call: Invocation, budget: Checked | None) -> int:
    if budget and budget.status:
        call.warn(f"{budget.title}: {budget.reason}")
    return budget.status if budget else 0


def _why_unchecked(budget: Budget, against: Against | None) -> str | None:
    """A job's first run has nothing to have grown from."""
    return against.problem if budget.growth_limits and against and against.is_missing else None


def _objections(shards: Sequence[Report], budget: Budget, against: Against | None) -> list[Objection]:
    is_first = bool(against and against.is_missing)
    objections = check(shards[0], budget, None if is_first else against)
    objections += [each for shard in shards[1:] for each in check(shard, budget)]
    if is_first and budget.growth_limits:  # such a run makes no baseline, so the next would pass too
        objections += map(unknown, all_gpu_tests_skipped("new", shards))
    return objections


def _budget(call: Invocation) -> Budget | Checked | None:
    """Or what is wrong with it."""
    texts = {setting: text for setting in BUDGET_OPTIONS if (text := option(call, setting.name))}
    if all(setting.field == "min_coverage" for setting in texts):
        return None
    limits: dict[str, Any] = {}
    for setting, text in texts.items():
        try:
            limits[setting.field] = setting.parse(text)
        except UserError as error:
            return Checked(BAD_USAGE, f"{setting.name}: {error}")
    budget = Budget(**limits)
    if budget.growth_limits and not (call.settings.baseline or is_cached(call)):
        return Checked(BAD_USAGE, f"{NEEDS_A_BASELINE}: set baseline")
    return budget
