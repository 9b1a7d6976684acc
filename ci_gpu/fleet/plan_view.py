"""A plan as a page, and as the JSON from which pytest runs one group."""

from collections.abc import Iterator
from typing import Any

from ci_gpu.analysis.names import count, quoted
from ci_gpu.baseline.comparison import NO_NAME
from ci_gpu.fleet.page import Block, Table
from ci_gpu.fleet.plan import NO_GPU, Group, Plan
from ci_gpu.inprocess.groups import FORMAT, KIND, REST
from ci_gpu.units import format_duration, format_size


def plan_blocks(plan: Plan, most_rows: int) -> Iterator[Block]:
    test_count = sum(len(group.tests) for group in plan.sizes)
    yield (
        f"{quoted(plan.key or NO_NAME)} on {plan.device_count} x {quoted(plan.devices)}: "
        f"{count(test_count, 'test')}, {format_duration(plan.duration_s)} in a row"
        + ("." if plan.is_timed_in_a_row else " by an estimate, since some were timed only beside others.")
    )
    headers = ("Group", "Memory", "Tests", "Time", "GPU time freed", "Cost saved")
    width = len(headers) - all(group.saved_cost is None for group in plan.sizes)
    rows = [_size_row(group)[:width] for group in plan.sizes]
    yield Table("Each test, by the smallest size that it fits with headroom", headers[:width], rows)
    yield (
        f"{quoted(REST)} stays where it is: tests that are larger, use several GPUs, or are new"
        + (f", and {plan.unmeasured_count:,} whose need was never measured" if plan.unmeasured_count else "")
        + ". Savings are for one run, if the tests take as long elsewhere."
    )
    for group in plan.sizes:
        if group.name != REST and group.tests and most_rows:
            title = "Took no GPU memory" if group.name == NO_GPU else f"Fit {group.name}"
            more = f" (the first {most_rows}; --json has all)" * (len(group.tests) > most_rows)
            yield Table(title + more, ("Test",), [(name,) for name in group.tests[:most_rows]])
    yield (
        f"With --pack, {count(plan.workers, 'worker')} {'is' if plan.workers == 1 else 'are'} worth having, "
        f"for {format_duration(plan.packed_duration_s)} at best. "
        "That goes by memory alone: tests also share the GPU's time and the host's cores."
    )
    if plan.shards:
        rows = [(each.name, f"{len(each.tests):,}", format_duration(each.duration_s)) for each in plan.shards]
        yield Table("Shards", ("Shard", "Tests", "Time"), rows)


def _size_row(group: Group) -> tuple[str, ...]:
    return (
        group.name,
        "" if group.usable_bytes is None else format_size(group.usable_bytes),
        f"{len(group.tests):,}",
        format_duration(group.duration_s),
        "" if group.saved_device_s is None else format_duration(group.saved_device_s),
        "" if group.saved_cost is None else f"{group.saved_cost:,.2f}",
    )


def plan_json(plan: Plan) -> dict[str, Any]:
    members = {"format": FORMAT, "kind": KIND, **_rounded(plan._asdict())}
    return members | {
        name: [_rounded(group._asdict()) for group in members[name]] for name in ("sizes", "shards")
    }


def _rounded(members: dict[str, Any]) -> dict[str, Any]:
    return {name: round(value, 4) if isinstance(value, float) else value for name, value in members.items()}
