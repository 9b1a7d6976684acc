"""`ci-gpu baseline add`: adds passing runs to a baseline."""

import argparse

from ci_gpu.baseline.add import Candidate, add, refusals
from ci_gpu.baseline.file import changing
from ci_gpu.cli.common import Invocation, command
from ci_gpu.fleet.collect import each_report
from ci_gpu.report.names import count
from ci_gpu.system.messages import say


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("add",), metavar="add")
    parser.add_argument("file", metavar="FILE", help="the baseline, which is made if there is none")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="recordings, JSON reports, or folders of them")


@command('ci-gpu baseline add gpu-baseline.json "$CI_GPU_DIR"', ("strict",), _add_arguments, inside_jobs=True)
def main(call: Invocation) -> int:
    candidates = [Candidate.of(*found) for found in each_report(call.args.runs, call.warn)]
    refused = refusals(candidates)
    for message in refused.values():
        call.warn(message)
    accepted = [each for place, each in enumerate(candidates) if place not in refused]
    with changing(call.args.file) as baseline:
        added = add(baseline, accepted, call.warn)
    others = (
        f"; {len(accepted) - added:,} were there already, are outdated or were left out"
        if len(accepted) > added
        else ""
    )
    say(f"added {count(added, 'run')} to {call.args.file}{others}")
    return call.status()
