"""Renders a plan as a page for people, and as the JSON file that pytest reads to run one group."""

from collections.abc import Iterator, Sequence

from ci_gpu.baseline.comparing.comparison import shown_name
from ci_gpu.inprocess.groups import FORMAT, KIND, REST
from ci_gpu.model.phrasing import count, quoted
from ci_gpu.model.units import format_duration, format_size
from ci_gpu.packing.plan.groups import Group, Plan
from ci_gpu.packing.plan.sizes import NO_GPU, Reason
from ci_gpu.report.blocks import Block, Cell, Name, Section, Table, Text

_REASONS: dict[Reason, str] = {
    "too_large": "held more memory than any of the GPU sizes has",
    "cache": "held too much memory, including the cache left by earlier tests",
    "kept_by_others": "would not fit together with the memory that other tests keep",
    "loading": "may use data cached by an earlier test, and loading that data would not fit",
    "subprocess": "ran a subprocess, whose peak memory may fall between two samples",
    "skipped_subtest": "already skips a subtest, so a new skip on a smaller GPU would go unnoticed",
    "names_a_gpu": "has a GPU in its id, so pytest may not collect it without a GPU",
    "several_gpus": "used several GPUs, or a GPU other than the first",
    "several_ranks": "ran on several ranks",
    "unmeasured": "never measured",
    "old_baseline": "measured only by an older ci-gpu; run main again to measure it",
    "expected_failure": "expected to fail",
    "keep_option": "named by --keep",
}
# The fields of `Plan` that have a different name in the JSON file.
_JSON_KEYS = {"size_groups": "sizes", "overestimated_count": "loose_count"}


def plan_blocks(plan: Plan, max_rows: int) -> Iterator[Block]:
    """Yields a plan's page: groups by GPU size, why some tests cannot move, worker advice and shards."""
    yield Text(_headline(plan))
    yield _table_of_sizes(plan.size_groups)
    yield Text("Savings are per run, and assume that the tests run equally fast after moving.")
    for group in plan.size_groups:
        if group.name != REST:
            title = "Took no GPU memory" if group.name == NO_GPU else f"Fit {group.name}"
            yield from _list_of_tests(title, group.tests, max_rows)
    yield from _rest_blocks(plan, max_rows)
    if plan.overestimated_count:
        yield Text(
            f"{count(plan.overestimated_count, 'test')} might fit a smaller size without the cache that "
            "earlier tests left. To find out, run main once with --pack."
        )
    yield Text(
        f"With --pack, use {count(plan.workers, 'worker')}. "
        f"The tests would then take at least {format_duration(plan.packed_duration_s)}. "
        "This estimate considers only GPU memory, but tests also compete for GPU time and CPU cores."
    )
    if plan.shards:
        rows = [
            (Name(shard.name), f"{len(shard.tests):,}", format_duration(shard.duration_s))
            for shard in plan.shards
        ]
        yield Section("Shards", [Table(("Shard", "Tests", "Time"), rows)])


def plan_json(plan: Plan) -> dict[str, object]:
    """Returns the members of a plan's JSON file."""
    fields = {_JSON_KEYS.get(name, name): value for name, value in plan._asdict().items()}
    members = {"format": FORMAT, "kind": KIND, **_rounded(fields)}
    members["sizes"] = [_rounded(group._asdict()) for group in plan.size_groups]
    members["shards"] = [_rounded(group._asdict()) for group in plan.shards]
    return members


def _headline(plan: Plan) -> str:
    test_count = sum(len(group.tests) for group in plan.size_groups)
    caveat = "" if plan.is_timed_in_a_row else " (an estimate: some were timed only in parallel runs)"
    return (
        f"{quoted(shown_name(plan.key))} on {plan.device_count} x {quoted(plan.devices)}: "
        f"{count(test_count, 'test')}, {format_duration(plan.duration_s)} when run serially{caveat}."
    )


def _table_of_sizes(groups: Sequence[Group]) -> Section:
    headers = ["Group", "Memory", "Tests", "Time", "GPU time freed"]
    if any(group.saved_cost is not None for group in groups):
        headers.append("Cost saved")
    rows = [_size_row(group)[: len(headers)] for group in groups]
    return Section(
        "Tests, grouped by the smallest GPU size that fits them with headroom", [Table(headers, rows)]
    )


def _rest_blocks(plan: Plan, max_rows: int) -> Iterator[Block]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in plan.rest_reasons.items():
        by_reason.setdefault(_REASONS[reason], []).append(name)
    if by_reason:
        rows = [(why, f"{len(names):,}") for why, names in by_reason.items()]
        title = f"Why tests stay on the current GPUs, in the group {quoted(REST)} (new tests also go there)"
        yield Section(title, [Table(("Reason", "Tests"), rows)])
    for why, names in by_reason.items():
        yield from _list_of_tests(f"In the group {quoted(REST)}: {why}", names, max_rows)


def _list_of_tests(title: str, names: Sequence[str], max_rows: int) -> Iterator[Block]:
    shown = names[:max_rows]
    if not shown:
        return
    if len(names) > max_rows:
        title += f" (the first {max_rows}; --json has all)"
    yield Section(title, [Table(("Test",), [(Name(name),) for name in shown])])


def _size_row(group: Group) -> tuple[Cell, ...]:
    return (
        Name(group.name),
        "" if group.usable_bytes is None else format_size(group.usable_bytes),
        f"{len(group.tests):,}",
        format_duration(group.duration_s),
        "" if group.saved_device_s is None else format_duration(group.saved_device_s),
        "" if group.saved_cost is None else f"{group.saved_cost:,.2f}",
    )


def _rounded(members: dict[str, object]) -> dict[str, object]:
    return {name: round(value, 4) if isinstance(value, float) else value for name, value in members.items()}
