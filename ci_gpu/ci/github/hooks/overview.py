"""`ci-gpu github-overview`: the step with `command: overview`, in a build's last job."""

from functools import partial

from ci_gpu.ci.github.hooks import runner
from ci_gpu.ci.github.hooks.cached_baselines import CachedBaselines
from ci_gpu.ci.integration.baselines import BaselineStore, comparison_fault, named_file, save_runs
from ci_gpu.ci.integration.budgets import NO_BUDGET, budget_status, check_build
from ci_gpu.ci.integration.options import option
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.fleet.collect import collect
from ci_gpu.fleet.overview import MOST_ROWS, overview, overview_blocks
from ci_gpu.model.errors import UserError
from ci_gpu.report.formats.markdown import as_markdown
from ci_gpu.report.formats.text_blocks import as_text
from ci_gpu.settings.given import resolve_settings


@command("ci-gpu github-overview")
def main(call: Invocation) -> int:
    """Shows the other jobs' reports on one page, checks the budget, and saves their baselines."""
    is_cached = runner.wants_cached_baseline(call)
    setting_names = ("price-per-hour",) if is_cached else ("price-per-hour", "baseline")
    call.settings = resolve_settings(call.environ, {}, setting_names, call.warn)
    store: BaselineStore | None = CachedBaselines(call) if is_cached else named_file(call)
    paths = option(call, "reports").splitlines() or ["."]
    collected = collect(paths, call.warn, whole=True)
    if not collected.reports:
        raise UserError("there is no overview: no report could be read")
    compare = partial(store.compare, is_whole_build=True) if store else None
    page = overview(collected, call.settings.prices, compare)
    blocks = list(overview_blocks(page, MOST_ROWS))
    print(as_text(blocks), flush=True)
    for _, against in page.groups:
        if fault := comparison_fault(against):
            call.warn(fault)
    # Check the budget before saving, since saving adds this build to a shared baseline file.
    budget = check_build(call, page, has_baseline=store is not None)
    with call.warning_on_error("cannot write the job summary"):
        budget_paragraph = "" if budget is NO_BUDGET else f"{budget.markdown()}\n"
        runner.add_to_summary(call, f"### ci-gpu: overview\n\n{budget_paragraph}{as_markdown(blocks)}\n")
    if store:
        save_runs(call, store, collected.reports)
    return budget_status(call, budget)
