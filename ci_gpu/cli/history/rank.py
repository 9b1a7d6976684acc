"""`ci-gpu rank`: ranks jobs by waste, and hosts by faults."""

import argparse
import re
import sys
from datetime import datetime, timedelta, timezone

from ci_gpu.cli.output.pages import add_page_arguments, prepare_stdout, print_page
from ci_gpu.command.arguments import add_json_argument, argument_type
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.fleet.causes import by_cause
from ci_gpu.fleet.collect import collect
from ci_gpu.fleet.rank import ORDERS, parse_time, rank_hosts, rank_jobs, start_of, trend
from ci_gpu.fleet.rank_view import Ranking, ranking_blocks, ranking_json, write_ranking_csv
from ci_gpu.model.errors import UserError
from ci_gpu.model.plain_text import json_text
from ci_gpu.model.units import parse_duration_s
from ci_gpu.report.types import Report
from ci_gpu.system.garbage import collector_paused
from ci_gpu.system.messages import say


def _parse_since(text: str) -> datetime:
    """Parses a date, or an age such as `7d` that is subtracted from the current time."""
    try:
        if re.match(r"\s*\d{4}-", text):
            return parse_time(text)
        return datetime.now(timezone.utc) - _parse_age(text)
    except (ValueError, OverflowError, UserError):
        raise UserError("expected a date such as 2026-03-01, or an age such as 7d or 4w") from None


def _parse_age(text: str) -> timedelta:
    """Parses a duration, also in weeks.

    A unit is required, since a bare number is unlikely to mean seconds.
    """
    if not text.strip()[-1:].isalpha():
        raise ValueError("no unit")
    without_weeks = re.sub(r"(\d+)\s*w(eeks?)?\b", lambda weeks: f"{int(weeks[1]) * 7}d", text.lower())
    return timedelta(seconds=parse_duration_s(without_weeks))


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="JSON reports, recordings, or folders or archives of them"
    )
    parser.add_argument(
        "--since", type=argument_type(_parse_since), metavar="WHEN", help="a date, or an age such as 7d or 4w"
    )
    parser.add_argument(
        "--by", type=str.lower, choices=ORDERS, default="idle", help="the order of the jobs (default: idle)"
    )
    add_page_arguments(parser, ("text", "markdown", "html", "csv", "json"))
    add_json_argument(parser)


@command("ci-gpu rank reports/ --by cost --price-per-hour 2.50", ("price-per-hour",), _add_arguments)
@collector_paused()
def main(call: Invocation) -> int:
    """Prints the ranking of all the reports that it finds."""
    args = call.args
    collected = collect(args.paths, say)
    if not collected.reports:
        raise UserError("there is nothing to rank: no report or recording could be read")
    runs = collected.reports
    if args.since:
        runs = [run for run in runs if _has_started_since(run, args.since)]
    prices = call.settings.prices
    older_count = len(collected.reports) - len(runs)
    ranking = Ranking(
        args.by,
        rank_jobs(runs, prices, args.by),
        rank_hosts(runs),
        trend(runs, prices),
        collected,
        older_count,
        [row for row, _ in by_cause(runs)],
    )
    prepare_stdout(args.format)
    if args.format == "json":
        print(json_text(ranking_json(ranking)))
    elif args.format == "csv":
        write_ranking_csv(ranking, sys.stdout)
    else:
        print_page(args.format, ranking_blocks(ranking, args.top), "Jobs and hosts")
    return 0


def _has_started_since(report: Report, since: datetime) -> bool:
    start = start_of(report)
    return start is not None and start >= since
