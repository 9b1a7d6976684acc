"""`ci-gpu check`: holds recordings to a budget."""

import argparse

from ci_gpu.analysis.build_report import build_report
from ci_gpu.baseline.summary import against_file
from ci_gpu.cli.common import Invocation, argument_type
from ci_gpu.cli.gate import BadUsage, gate, give_answer
from ci_gpu.cli.no_effect import tell_without_findings
from ci_gpu.gates.answer import decide, unknown
from ci_gpu.gates.budget import BUDGET_OPTIONS, Budget
from ci_gpu.gates.check import NEEDS_A_BASELINE, WITHIN_BUDGET, check
from ci_gpu.model.errors import UserError
from ci_gpu.sidecar.location import OwnRecordings, jobs_segments, own_recordings

_CURE = "name the recording, or set CI_GPU_DIR for the run and the check"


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


def _recordings(call: Invocation) -> OwnRecordings:
    if call.args.recordings:
        return OwnRecordings(call.args.recordings)
    own = own_recordings(call.settings, call.environ)
    if not own.certain:
        raise UserError(f"no recording is known to be this job's; {_CURE}")
    return own


@gate(
    "ci-gpu check --max-memory 20GiB --fail-on stall,hardware_fault", ("general", "findings"), _add_arguments
)
def main(call: Invocation) -> int:
    args = call.args
    budget = Budget(**{name: value for name in Budget._fields if (value := getattr(args, name)) is not None})
    if not budget.has_limits:
        raise BadUsage("give a budget: --max-memory, --max-test-memory, --min-utilization or --fail-on")
    baseline = call.settings.baseline if budget.uses_baseline else None
    if budget.growth_limits and not baseline:
        raise BadUsage(f"{NEEDS_A_BASELINE}: give --baseline")
    if not budget.fail_on:
        tell_without_findings(call, "there is no --fail-on", but=("baseline",) if baseline else ())
    paths, doubtful = _recordings(call)
    objections = [unknown(f"{path} may be this job's too; {_CURE}") for path in doubtful]
    simulated = False
    for path in paths:  # each must meet the budget by itself
        try:
            segments, are_own = jobs_segments(path, call.settings, call.environ)
            if not (are_own or args.recordings or args.directory):
                raise UserError(
                    f"this job has recorded nothing in {path}; name it to check another job's runs"
                )
            report = build_report(segments, call.settings._replace(baseline=None), timelines=False)
        except UserError as error:
            objections.append(unknown(str(error)))
            continue
        simulated |= report.simulated
        prefix = f"{path}: " if len(paths) > 1 else ""
        found = check(report, budget, against_file([report], baseline) if baseline else None)
        objections += [each._replace(message=prefix + each.message) for each in found]
    return give_answer(call, decide(objections, WITHIN_BUDGET), simulated)
