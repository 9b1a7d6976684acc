"""Checks a job, or all the jobs of a build, against the budget in an integration's options."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ci_gpu.baseline.comparing.comparison import all_gpu_tests_skipped
from ci_gpu.baseline.identity import job_key
from ci_gpu.baseline.summary import BaselineComparison
from ci_gpu.ci.integration.options import option
from ci_gpu.command.definition import BAD_USAGE
from ci_gpu.command.invocation import Invocation
from ci_gpu.gates.answer import Objection, Result, decide, in_one_line, unknown
from ci_gpu.gates.budget import BUDGET_OPTIONS, Budget
from ci_gpu.gates.check import NEEDS_A_BASELINE, WITHIN_BUDGET, check
from ci_gpu.model.errors import UserError
from ci_gpu.model.phrasing import quoted
from ci_gpu.report.formats.markdown_text import sentence
from ci_gpu.report.types import Report

if TYPE_CHECKING:
    from ci_gpu.fleet.overview import Overview

_MAX_REASON_CHARACTERS = 1000


class BudgetResult(NamedTuple):
    """Whether a job has met its budget, and why."""

    status: int  # the exit status that `ci-gpu check` would return
    reason: str
    fails_only_by_growth: bool = False  # the job would pass if it were not compared with a baseline
    lacks_baseline: bool = False  # growth was not checked, as there is no baseline yet; this is not a failure

    @property
    def has_failed(self) -> bool:
        """Whether the budget fails the job, because it is exceeded or could not be checked."""
        return self.status != Result.YES

    @property
    def bars_baseline(self) -> bool:
        """Whether the run must not be saved to the baseline.

        A run that fails only by growth is saved, because growth on the default branch becomes the new norm.
        """
        return self.has_failed and not self.fails_only_by_growth

    @property
    def title(self) -> str:
        """The result in two or three words."""
        if self.status == Result.NO:
            return "Budget exceeded"
        if self.has_failed:
            return "Budget not checked"
        return "Growth not checked" if self.lacks_baseline else "Budget met"

    def markdown(self) -> str:
        """Returns the result as a line of the job's page. It is empty if no budget is set."""
        if self is NO_BUDGET:
            return ""
        return f"**{self.title}:** {sentence(self.reason[:_MAX_REASON_CHARACTERS])}\n"


NO_BUDGET = BudgetResult(Result.YES, "no budget is set")


def check_job(call: Invocation, report: Report | None, against: BaselineComparison | None) -> BudgetResult:
    """Checks a job's own report against the budget. Without a report, the result is unknown."""
    try:
        budget = _read_budget(call, has_baseline=bool(call.settings.baseline))
    except UserError as error:
        return BudgetResult(BAD_USAGE, str(error))
    if budget is None:
        return NO_BUDGET
    if report is None:
        return BudgetResult(Result.UNKNOWN, "there is no recording")
    why_unchecked = _why_growth_is_unchecked(budget, against)
    answer = decide(_objections([report], budget, against), why_unchecked or WITHIN_BUDGET)
    notice = "SIMULATED devices: " if report.simulated else ""
    return BudgetResult(
        answer.result,
        notice + answer.reason,
        fails_only_by_growth=answer.result != Result.YES and not check(report, budget),
        lacks_baseline=bool(why_unchecked),
    )


def check_build(call: Invocation, page: "Overview", *, has_baseline: bool) -> BudgetResult:
    """Checks each job in a build's overview against the budget."""
    try:
        budget = _read_budget(call, has_baseline=has_baseline)
    except UserError as error:
        return BudgetResult(BAD_USAGE, str(error))
    if budget is None:
        return NO_BUDGET
    objections = [unknown(f"a report was left out: {why}") for why in page.collected.skipped]
    unchecked = []
    for shards, against in page.groups:
        prefix = f"in {quoted(job_key(shards[0]))}, "
        objections += [objection.with_prefix(prefix) for objection in _objections(shards, budget, against)]
        if why := _why_growth_is_unchecked(budget, against):
            unchecked.append(unknown(prefix + why))
    answer = decide(objections, in_one_line(unchecked) if unchecked else WITHIN_BUDGET)
    return BudgetResult(answer.result, answer.reason, lacks_baseline=bool(unchecked))


def budget_status(call: Invocation, budget: BudgetResult) -> int:
    """Warns if the budget check failed, and returns the hook's exit status."""
    if budget.has_failed:
        call.warn(f"{budget.title}: {budget.reason}")
    return budget.status


def _read_budget(call: Invocation, *, has_baseline: bool) -> Budget | None:
    """Reads the budget from the options, or returns None if no limit is set. Raises UserError if invalid."""
    given = [setting for setting in BUDGET_OPTIONS if option(call, setting.name)]
    if all(setting.field == "min_coverage" for setting in given):
        return None
    limits: dict[str, Any] = {}
    for setting in given:
        try:
            limits[setting.field] = setting.parse(option(call, setting.name))
        except UserError as error:
            raise UserError(f"{setting.name}: {error}") from None
    budget = Budget(**limits)
    if budget.growth_limits and not has_baseline:
        raise UserError(f"{NEEDS_A_BASELINE}: set baseline")
    return budget


def _why_growth_is_unchecked(budget: Budget, against: BaselineComparison | None) -> str | None:
    """Returns the reason if a limit on growth is set but the job has no baseline yet, or else None."""
    if against is None or not against.is_missing:
        return None
    return against.problem if budget.growth_limits else None


def _objections(
    shards: Sequence[Report], budget: Budget, against: BaselineComparison | None
) -> list[Objection]:
    """Checks each of a job's shards. `against` covers all the shards together, so it is checked only once."""
    is_first_run = against is not None and against.is_missing
    objections = check(shards[0], budget, None if is_first_run else against)
    for shard in shards[1:]:
        objections += check(shard, budget)
    # Object if a first run skips all its GPU tests. Such a run creates no baseline, so every later run would
    # also pass unchecked.
    if is_first_run and budget.growth_limits:
        objections += map(unknown, all_gpu_tests_skipped("new", shards))
    return objections
