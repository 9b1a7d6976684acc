"""The Report's types for tests and their fixtures."""

from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

from ci_gpu.model.records import Packing, Runner, UnseenWork
from ci_gpu.report.figures import TestFigure, declared_figures
from ci_gpu.report.types.basics import Internal

# How certain a test's memory need is.
NeedBasis = Literal["exact", "lower_bound", "sampled"]


class TestReport(NamedTuple):
    """One attempt of one test, on one rank. Its fields are plain values, so that a `PackedList` can hold it.

    A `TestFigure` in a field's annotation declares the field's span attribute and how the HTML page shows it.
    The field does not have to be listed anywhere else.
    """

    id: str
    outcome: str | None  # "passed", "failed", "error", "skipped", "xfailed", "xpassed" or "rerun"
    start_ns: int
    duration_ns: int | None  # None only if another tool removed it from the JSON
    # The mean utilization of the job's whole devices while the test ran.
    utilization_mean: Annotated[float | None, TestFigure("%", "gpu.utilization.mean", scope="devices")]
    # The highest used memory that the driver reported during the test. A very short test may have none.
    memory_peak_bytes: Annotated[
        int | None, TestFigure("B", "gpu.memory.peak", "Peak", always_has_column=True)
    ]
    # Whether the peak, start and end memory cover only the test's process, or the whole device.
    memory_basis: Literal["process", "device"] | None
    # The used memory that the driver reported before the test.
    memory_start_bytes: Annotated[
        int | None, TestFigure("B", "gpu.memory.start", "Used at\u00a0start", always_has_column=True)
    ]
    # The used memory that the driver reported after the test.
    memory_end_bytes: Annotated[
        int | None, TestFigure("B", "gpu.memory.end", "At end", always_has_column=True)
    ]
    # PyTorch's `max_memory_allocated` for this test.
    framework_peak_bytes: Annotated[int | None, TestFigure("B", "gpu.memory.framework_peak", "PyTorch peak")]
    # The device on which the test allocated the most or, failing that, the device with the highest reading.
    # The peak, start and end memory refer to this device.
    uuid: str | None
    # The test's peak allocation, above the memory that was live before and after the test.
    memory_own_bytes: Annotated[int | None, TestFigure("B", "gpu.memory.own", "Own memory")] = None
    # Memory that the test allocated and did not free, such as a cached model.
    memory_kept_bytes: Annotated[int | None, TestFigure("B")] = None
    # All memory held by the test's process, including the cache. This much is known to be enough.
    memory_held_bytes: Annotated[int | None, TestFigure("B", "gpu.memory.held")] = None
    # The minimum memory that the test requires when run alone, on the device where it requires the most.
    memory_need_bytes: Annotated[
        int | None, TestFigure("B", "gpu.memory.need", "Need", readout="need", always_has_column=True)
    ] = None
    memory_need_basis: NeedBasis | None = None  # how certain `memory_need_bytes` is
    # The next four fields are the whole job's host usage while the test ran.
    cpu_cores_mean: Annotated[
        float | None, TestFigure("cores", "host.cpu.mean_millicores", "CPU", scope="host")
    ] = None
    host_memory_peak_bytes: Annotated[
        int | None, TestFigure("B", "host.memory.peak_bytes", "Host memory", scope="host")
    ] = None
    disk_bytes_per_s: Annotated[int | None, TestFigure("B/s", "host.disk.bytes_per_s", scope="host")] = None
    network_bytes_per_s: Annotated[
        int | None, TestFigure("B/s", "host.network.bytes_per_s", scope="host")
    ] = None
    # The test's need and held memory on each device, by UUID. None if the test used only the device `uuid`.
    memory_needs_bytes: Mapping[str, int] | None = None
    memory_held_by_uuid: Mapping[str, int] | None = None
    worker: int | None = None  # the index of the test's process among the job's test processes, from 0
    unseen_work: UnseenWork | None = None  # work that the memory figures may miss, such as a subprocess
    # The rank of the test's process, if a launcher such as torchrun gave it one.
    rank: Annotated[int | None, TestFigure("", "ci.gpu.test.rank")] = None

    # These fields are set only for a test that ran under `--pack`.
    # "beside": in parallel with other tests. "alone": by itself. "again": rerun by itself after an
    # out-of-memory error.
    packing: Packing | None = None
    booked_need_bytes: int | None = None  # the need booked from history or a marker, without headroom
    first_uuid: str | None = None  # the test's `cuda:0`, if that differs from the job's first device

    # The remaining fields are results too, but the JSON omits them, since it repeats each key for up to a
    # million tests. First, how and where the test ran.
    runner: Internal[Runner] = "pytest"
    session: Internal[str | None] = None  # the runner's command, as in `Mark.session`
    process: Internal[str | None] = None  # the `procfs.identity` of the test's process
    overlapped: Internal[bool] = False  # another test ran at the same time, as under xdist
    # False if the test was still running when its process or the recording ended.
    finished: Internal[bool] = True
    died: Internal[bool] = False  # the test is unfinished because its process was seen to exit

    # For the test's span.
    samples: Annotated[Internal[int], TestFigure("samples", "gpu.sample.count")] = 0  # taken during the test
    utilization_max: Annotated[
        Internal[float | None], TestFigure("%", "gpu.utilization.max", scope="devices")
    ] = None
    host_memory_is_lower_bound: Internal[bool] = False

    # For the HTML page.
    memory_peak_time_ns: Internal[int | None] = None
    # Of several devices that hold the test's memory, those on which the test itself allocated, most first.
    own_uuids: Internal[tuple[str, ...]] = ()

    # For the gates and the findings.
    # An upper bound on the need. It is set when the need is unknown because an earlier peak in the same
    # process hides the test's peak.
    most_need_bytes: Internal[int | None] = None
    unread_context_bytes: Internal[int] = 0  # the most that the need may lack, if a context was never read
    # Growth in used memory that the test certainly caused, and that remained after the test.
    memory_left_bytes: Internal[int | None] = None

    @property
    def end_ns(self) -> int:
        """The test's end time, or its start time if the duration is unknown."""
        return self.start_ns if self.duration_ns is None else self.start_ns + self.duration_ns

    @property
    def has_failed(self) -> bool:
        """Whether the test failed, had an error, or died with its process."""
        return self.died or self.outcome in ("failed", "error")

    @property
    def fullest_uuid(self) -> str | None:
        """The UUID of the device on which the test needs the most memory."""
        needs = self.memory_needs_bytes
        return max(needs, key=needs.__getitem__) if needs else self.uuid

    def was_running_at(self, time_ns: int) -> bool:
        """Whether the time lies between the test's start and end, inclusive."""
        return self.start_ns <= time_ns <= self.end_ns


TEST_FIGURES = declared_figures(TestReport)


class FixtureReport(NamedTuple):
    """The memory used to set up a shared fixture in one process.

    Importing the tests is reported as a fixture named `(imports)`.
    """

    id: str
    worker: int  # the index of the process, as in `TestReport.worker`
    uuid: str | None  # the device on which the set-up used the most memory
    memory_own_bytes: int | None  # the set-up's peak allocation, above what was live before and after
    memory_kept_bytes: int  # memory that the set-up allocated and did not free


class StartUp(NamedTuple):
    """The time from a process's start to its first test, which goes to imports and collection."""

    worker: int  # the index of the process, as in `TestReport.worker`
    rank: int | None
    start_ns: int
    duration_ns: int


class KeptTensors(NamedTuple):
    """The tensors that a test or a shared fixture left allocated, by which a cached model is recognized."""

    id: str
    worker: int  # the index of the process, as in `TestReport.worker`
    sizes_bytes: tuple[int, ...]  # on all devices; empty if the tensors were not listed
    counts: tuple[int, ...]  # the number of tensors of each of those sizes
    released_bytes: int  # memory from before the test that the test freed, as a cache does on eviction


class Leak(NamedTuple):
    """Memory that a test did not free, and that its process still held after the last test."""

    test: str
    uuid: str | None
    size_bytes: int
    worker: int | None = None  # the index of the process, as in `TestReport.worker`


class OutgrownReport(NamedTuple):
    """A packed test that needed more than its history or its marker said."""

    id: str
    booked_bytes: int  # the need that packing booked for the test
    need_bytes: int  # the need that was measured


class PackingReport(NamedTuple):
    """The tests that ran under `--pack`. The lists may be truncated, but the counts are complete."""

    test_count: int
    alone_count: int  # the number of tests that ran alone, excluding reruns
    duration_ns: int  # the time from the workers' start until the last worker ended
    # The tests' total duration when run serially, according to the baseline. Tests without a serial timing
    # are left out, and the value is None if no test has one.
    in_a_row_ns: int | None
    is_estimate: bool  # `in_a_row_ns` is a lower bound: some tests have no serial time, or have got quicker
    passed_only_alone: tuple[str, ...]  # tests that ran out of memory in parallel, then passed alone
    passed_only_alone_count: int
    outgrown: tuple[OutgrownReport, ...]  # tests that needed more memory than was booked
    outgrown_count: int
