"""The Report's types for the job's use of its host, which also explains the devices' idle time."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ci_gpu.model.meters import MetricStats
from ci_gpu.report.series import Series
from ci_gpu.report.types.basics import Internal

# What the job was doing while its devices were idle.
IdleCause = Literal["cpu", "disk", "network", "waiting", "unknown"]


class HostReport(NamedTuple):
    """The job's own use of its host. A total is None unless it was read for most of the time."""

    cpu_cores: MetricStats | None
    cpu_quota_cores: float | None  # the job's CPU limit
    cpu_throttled_ns: int | None  # time for which the CPU quota throttled the job
    busiest_process: str | None  # the name of the process that used the most CPU time
    memory_peak_bytes: int | None  # peak RAM use, excluding the page cache
    memory_limit_bytes: int | None
    oom_kills: int | None  # the number of OOM kills in the job's cgroup, which other jobs may share
    disk_read_bytes: int | None
    disk_written_bytes: int | None
    network_received_bytes: int | None
    network_sent_bytes: int | None
    # Bytes received and sent on a shared network, including neighbours' traffic.
    shared_network_bytes: int | None
    scopes: Mapping[str, str]  # how each resource was measured, such as {"cpu": "cgroup_v2"}
    sampled_ns: int  # the total time covered by host samples
    misses_work: bool = False  # some of the job's work may be unmeasured, such as work behind `docker run`
    # The job had no cgroup of its own, so each figure of its RAM is a lower bound, also in phases and tests.
    memory_is_lower_bound: bool = False
    # The host's memory was short, and such a lower bound does not show whether the job held it.
    has_unexplained_shortage: bool = False
    series: Internal[Series | None] = None  # every sample, used only to draw charts


class IdleStretch(NamedTuple):
    """A part of an idle period that has one cause, and lies in one phase."""

    start_ns: int
    duration_ns: int
    cause: IdleCause
    process: str | None = None  # the busiest process; None if the cause is "waiting" or "unknown"
    phase: str | None = None
    test: str | None = None  # the test that ran for most of the stretch, if exactly one did
    cpu_cores: float | None = None  # the CPU usage of `process`
    bytes_per_s: int | None = None  # the transfer rate, if the cause is "disk" or "network"

    @property
    def end_ns(self) -> int:
        """When it ended."""
        return self.start_ns + self.duration_ns


class IdlePeriod(NamedTuple):
    """A time in which some of the job's devices were idle without a break."""

    start_ns: int
    duration_ns: int
    uuids: tuple[str, ...]  # the idle devices
    others_busy_ns: int | None = None  # for how long other devices worked meanwhile; None if that is unknown
    unknown_uuids: tuple[str, ...] = ()  # in a period in which no device worked: those that were not read
    # The time for each IdleCause. None if the host was not sampled, or if its use served other devices' work.
    causes_ns: Mapping[str, int] | None = None
    parts: tuple[IdleStretch, ...] = ()  # the longest parts that have one cause, in order of time
    phase: str | None = None  # the phase that covers most of the period
    test: str | None = None  # the test that ran for most of the period, if exactly one did

    @property
    def end_ns(self) -> int:
        """When it ended."""
        return self.start_ns + self.duration_ns
