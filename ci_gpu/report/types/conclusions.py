"""The Report's types for what ci-gpu concludes: the verdict, findings, and changes against main."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ci_gpu.model.findings import Level
from ci_gpu.report.types.basics import Internal, Stretch

# Why a job failed.
Cause = Literal[
    "out_of_memory", "host_out_of_memory", "node_fault", "stall", "timeout", "crash", "environment", "other"
]


class Verdict(NamedTuple):
    """Why the job failed."""

    cause: Cause
    retry: bool  # whether the job would probably pass on another node
    message: str  # plain text, with names in double quotes
    tests: tuple[str, ...] = ()  # the ids of the tests involved
    uuids: tuple[str, ...] = ()  # the devices involved
    kind: str | None = None  # the variety of the cause, such as "driver_too_old"
    ranks: tuple[int, ...] | None = None  # the ranks to blame; None if they are unknown
    when: Stretch | None = None  # when the failure happened; None if that is unknown


class Finding(NamedTuple):
    """Something that the job's owner should act on."""

    code: str
    message: str  # plain text, with names in double quotes
    level: Level
    uuids: tuple[str, ...]  # the devices that the finding is about
    when: Stretch | None = None  # the period that shows the problem best; None means the whole job
    tests: tuple[str, ...] = ()  # the ids of the tests that the finding is about


class ChangeReport(NamedTuple):
    """A figure that differs from the baseline by more than normal noise."""

    kind: Literal["job", "phase", "test", "fixture"]
    name: str
    metric: Literal["memory_bytes", "duration_s"]
    base: float  # the baseline's value, in the unit of `metric`
    new: float  # this run's value, in the unit of `metric`
    rank: int | None = None  # set if the change is that of one rank of a test


class TestOnMain(NamedTuple):
    """A test's figures on main, and by how much they grew. Figures that cannot be compared are None."""

    id: str
    memory_bytes: int | None  # own memory, or else the need, or else the peak
    memory_growth_bytes: int | None
    duration_s: float | None
    duration_growth_s: float | None
    has_memory_changed: bool  # the growth or decrease is more than normal noise
    has_duration_changed: bool


class ChangesReport(NamedTuple):
    """The changes in a run against its baseline. The lists may be truncated, but the counts are complete."""

    baseline_runs: int  # the number of baseline runs compared against
    problem: str | None = None  # why the comparison is incomplete or impossible
    changes: tuple[ChangeReport, ...] = ()  # increases come first, then larger changes before smaller
    change_count: int = 0
    new_tests: tuple[str, ...] = ()
    new_test_count: int = 0
    vanished_tests: tuple[str, ...] = ()  # tests that are in the baseline but not in this run
    vanished_test_count: int = 0
    shards: str | None = None  # text such as "1 of 3 shards", if some shards are missing
    are_times_compared: bool = True  # False if the baseline has too few runs to compare durations
    tests: Internal[Sequence[TestOnMain]] = ()  # every test that main has too, only for the HTML page
