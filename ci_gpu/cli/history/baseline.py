"""`ci-gpu baseline add`: adds passing runs to a baseline."""

import argparse

from ci_gpu.baseline.add import Candidate, add, rejections
from ci_gpu.baseline.storage.file import edit_baseline
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.fleet.collect import each_report
from ci_gpu.model.phrasing import count
from ci_gpu.system.messages import say


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("add",), metavar="add")
    parser.add_argument("file", metavar="FILE", help="the baseline, which is made if there is none")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="recordings, JSON reports, or folders of them")


@command('ci-gpu baseline add gpu-baseline.json "$CI_GPU_DIR"', ("strict",), _add_arguments, inside_jobs=True)
def main(call: Invocation) -> int:
    """Adds the runs that qualify to the baseline, and warns about each run that does not."""
    candidates = [Candidate.of(name, report) for name, report in each_report(call.args.runs, call.warn)]
    refused = rejections(candidates)
    for message in refused.values():
        call.warn(message)
    accepted = [candidate for index, candidate in enumerate(candidates) if index not in refused]
    with edit_baseline(call.args.file) as baseline:
        added_count = add(baseline, accepted, call.warn)
    message = f"added {count(added_count, 'run')} to {call.args.file}"
    if len(accepted) > added_count:
        message += f"; {len(accepted) - added_count:,} were there already, are outdated or were left out"
    say(message)
    return call.exit_status()
