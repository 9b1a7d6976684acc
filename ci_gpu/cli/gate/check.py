"""`ci-gpu check`: checks recordings against a budget."""

import argparse

from ci_gpu.analysis.build_report import build_report
from ci_gpu.baseline.summary import against_file
from ci_gpu.cli.output.answers import BadUsage, gate, give_answer
from ci_gpu.command.arguments import argument_type
from ci_gpu.command.invocation import Invocation
from ci_gpu.command.no_effect import tell_unused_finding_flags
from ci_gpu.gates.answer import decide, unknown
from ci_gpu.gates.budget import BUDGET_OPTIONS, Budget
from ci_gpu.gates.check import NEEDS_A_BASELINE, WITHIN_BUDGET, check
from ci_gpu.model.errors import UserError
from ci_gpu.report.types import Report
from ci_gpu.sidecar.own_recordings import OwnRecordings, jobs_segments, own_recordings

_REMEDY = "name the recording, or set CI_GPU_DIR for the run and the check"


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recordings", nargs="*", metavar="DIR", help="recordings, checked one by one (default: this job's)"
    )
    for option in BUDGET_OPTIONS:
        parser.add_argument(
            option.flag,
            dest=option.field,
            type=argument_type(option.parse),
            action="extend" if option.is_list else "store",
            metavar=option.metavar,
            help=option.description,
        )


@gate(
    "ci-gpu check --max-memory 20GiB --fail-on stall,hardware_fault", ("general", "findings"), _add_arguments
)
def main(call: Invocation) -> int:
    """Checks each recording separately against the budget, and prints the combined answer."""
    budget = _budget(call.args)
    baseline = call.settings.baseline if budget.uses_baseline else None
    if budget.growth_limits and not baseline:
        raise BadUsage(f"{NEEDS_A_BASELINE}: give --baseline")
    if not budget.fail_on:
        tell_unused_finding_flags(call, "there is no --fail-on", but=("baseline",) if baseline else ())
    paths, doubtful_paths = _recordings(call)
    objections = [unknown(f"{path} may be this job's too; {_REMEDY}") for path in doubtful_paths]
    is_simulated = False
    for path in paths:
        try:
            report = _read_report(call, path)
        except UserError as error:
            objections.append(unknown(str(error)))
            continue
        is_simulated |= report.simulated
        against = against_file([report], baseline) if baseline else None
        prefix = f"{path}: " if len(paths) > 1 else ""
        objections += [objection.with_prefix(prefix) for objection in check(report, budget, against)]
    return give_answer(call, decide(objections, WITHIN_BUDGET), is_simulated)


def _budget(args: argparse.Namespace) -> Budget:
    limits = {name: getattr(args, name) for name in Budget._fields}
    budget = Budget(**{name: limit for name, limit in limits.items() if limit is not None})
    if not budget.has_limits:
        raise BadUsage("give a budget: --max-memory, --max-test-memory, --min-utilization or --fail-on")
    return budget


def _recordings(call: Invocation) -> OwnRecordings:
    """Returns the recordings named on the command line or, by default, this job's recordings."""
    if call.args.recordings:
        return OwnRecordings(call.args.recordings)
    own = own_recordings(call.settings, call.environ)
    if not own.certain:
        raise UserError(f"no recording is known to be this job's; {_REMEDY}")
    return own


def _read_report(call: Invocation, path: str) -> Report:
    """Builds a recording's report, without a baseline.

    Another job's recording is accepted only if it is named on the command line.
    """
    segments, are_own = jobs_segments(path, call.settings, call.environ)
    is_named = call.args.recordings or call.args.directory
    if not (are_own or is_named):
        raise UserError(f"this job has recorded nothing in {path}; name it to check another job's runs")
    return build_report(segments, call.settings._replace(baseline=None), timelines=False)
