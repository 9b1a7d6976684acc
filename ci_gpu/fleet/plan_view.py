"""Shows a plan as a page, and as the JSON from which pytest runs one group."""

from collections.abc import Iterator, Sequence

from ci_gpu.baseline.comparing.comparison import shown_name
from ci_gpu.fleet.page import Block, Table
from ci_gpu.inprocess.groups import FORMAT, KIND, REST
from ci_gpu.model.units import format_duration, format_size
from ci_gpu.packing.plan.groups import Group, Plan
from ci_gpu.packing.plan.sizes import NO_GPU, Reason
from ci_gpu.report.names import count, quoted

_REASONS: dict[Reason, str] = {
    "too_large": "held more than any of the sizes has",
    "cache": "held too much, counting the cache of earlier tests",
    "kept_by_others": "would not fit beside what other tests keep",
    "loading": "may use what an earlier test loaded, and loading that took more",
    "subprocess": "ran a subprocess, whose peak may fall between two readings",
    "skipped_subtest": "skips a subtest, so another skip would go unnoticed",
    "names_a_gpu": "its id names a GPU, so it may not exist without one",
    "several_gpus": "used several GPUs, or another than the first",
    "unmeasured": "never measured",
    "old_baseline": "measured only by an earlier ci-gpu, until main runs again",
    "expected_failure": "expected to fail",
    "keep_option": "named by --keep",
}


def plan_blocks(plan: Plan, most_rows: int) -> Iterator[Block]:
    """Yields the page of a plan: its groups by size, why tests stay in the rest, workers and shards."""
    yield _headline(plan)
    yield _table_of_sizes(plan.sizes)
    yield "Savings are for one run, if the tests take as long elsewhere."
    for group in plan.sizes:
        if group.name != REST:
            title = "Took no GPU memory" if group.name == NO_GPU else f"Fit {group.name}"
            yield from _list_of_tests(title, group.tests, most_rows)
    yield from _rest_blocks(plan, most_rows)
    if plan.loose_count:
        yield (
            f"{count(plan.loose_count, 'test')} might fit a smaller size without the cache that earlier "
            "tests left. One run of main with --pack measures that."
        )
    yield (
        f"With --pack, {count(plan.workers, 'worker is', 'workers are')} worth having, "
        f"for {format_duration(plan.packed_duration_s)} at best. "
        "That goes by memory alone: tests also share the GPU's time and the host's cores."
    )
    if plan.shards:
        rows = [
            (shard.name, f"{len(shard.tests):,}", format_duration(shard.duration_s)) for shard in plan.shards
        ]
        yield Table("Shards", ("Shard", "Tests", "Time"), rows)


def plan_json(plan: Plan) -> dict[str, object]:
    """Returns the members of a plan's JSON file."""
    members = {"format": FORMAT, "kind": KIND, **_rounded(plan._asdict())}
    members["sizes"] = [_rounded(group._asdict()) for group in plan.sizes]
    members["shards"] = [_rounded(group._asdict()) for group in plan.shards]
    return members


def _headline(plan: Plan) -> str:
    test_count = sum(len(group.tests) for group in plan.sizes)
    caveat = "" if plan.is_timed_in_a_row else " by an estimate, since some were timed only beside others"
    return (
        f"{quoted(shown_name(plan.key))} on {plan.device_count} x {quoted(plan.devices)}: "
        f"{count(test_count, 'test')}, {format_duration(plan.duration_s)} in a row{caveat}."
    )


def _table_of_sizes(groups: Sequence[Group]) -> Table:
    headers = ["Group", "Memory", "Tests", "Time", "GPU time freed"]
    if any(group.saved_cost is not None for group in groups):
        headers.append("Cost saved")
    rows = [_size_row(group)[: len(headers)] for group in groups]
    return Table("Each test, by the smallest size that it fits with headroom", headers, rows)


def _rest_blocks(plan: Plan, most_rows: int) -> Iterator[Block]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in plan.rest_reasons.items():
        by_reason.setdefault(_REASONS[reason], []).append(name)
    if by_reason:
        rows = [(why, f"{len(names):,}") for why, names in by_reason.items()]
        yield Table(f"Why tests stay in {quoted(REST)}, as new ones do too", ("Reason", "Tests"), rows)
    for why, names in by_reason.items():
        yield from _list_of_tests(f"In {REST}: {why}", names, most_rows)


def _list_of_tests(title: str, names: Sequence[str], most_rows: int) -> Iterator[Block]:
    shown = names[:most_rows]
    if not shown:
        return
    if len(names) > most_rows:
        title += f" (the first {most_rows}; --json has all)"
    yield Table(title, ("Test",), [(name,) for name in shown])


def _size_row(group: Group) -> tuple[str, ...]:
    return (
        group.name,
        "" if group.usable_bytes is None else format_size(group.usable_bytes),
        f"{len(group.tests):,}",
        format_duration(group.duration_s),
        "" if group.saved_device_s is None else format_duration(group.saved_device_s),
        "" if group.saved_cost is None else f"{group.saved_cost:,.2f}",
    )


def _rounded(members: dict[str, object]) -> dict[str, object]:
    return {name: round(value, 4) if isinstance(value, float) else value for name, value in members.items()}
