"""The Report's types for the job, its runs and its phases."""

from typing import NamedTuple

from ci_gpu.model.job import JobStatus, Leftover, TimeLimit
from ci_gpu.report.types.basics import Internal


class JobReport(NamedTuple):
    """Which CI job a run belongs to."""

    id: str | None = None
    name: str | None = None
    url: str | None = None
    host: str | None = None
    start: str | None = None  # the start time, in ISO 8601
    key: str | None = None  # matches runs of the same job across builds; None in the first release's reports
    build_id: str | None = None
    shard: str | None = None  # which shard of a split test suite the job ran
    attempt: int | None = None
    revision: str | None = None  # the commit that was built
    head_revision: str | None = None  # the head commit of the pull request, if there is one


class RunReport(NamedTuple):
    """One run of a sampler."""

    run_id: str | None
    job: JobReport
    start_ns: int
    duration_ns: int
    interval_ns: int  # the sampling interval
    exit_status: int | None
    job_status: JobStatus | None = None  # the job's result, from a CI system that gives no exit status
    end_reason: str | None = None  # why the sampler stopped; None if it was killed or is still running
    exporting: bool = False  # the run had a destination to export to
    has_devices: bool = True  # the sampler found at least one device
    cancelled_ns: int | None = None  # when the run's command was asked to terminate
    ignored_findings: tuple[str, ...] = ()  # the finding codes that the user asked to ignore
    # The phase of the first `ci-gpu run` that joined this run's sampler, and whose command failed.
    failed_phase: Internal[str | None] = None
    time_limit: TimeLimit | None = None
    terminated_ns: int | None = None  # when ci-gpu began to end the job, which hung
    ended_leftovers: tuple[Leftover, ...] = ()  # the processes that ci-gpu ended after the job

    @property
    def deadline_ns(self) -> int | None:
        """When the time limit is reached."""
        return self.start_ns + self.time_limit.left_ns if self.time_limit else None

    @property
    def has_failed(self) -> bool:
        """Whether the run's command or job is known to have failed or been cancelled."""
        if self.exit_status or self.terminated_ns is not None:
            return True
        return self.job_status in ("failure", "cancelled", "timed_out")

    @property
    def was_cancelled(self) -> bool:
        """Whether the run's command was asked to terminate, or the CI system reported a cancellation."""
        return self.cancelled_ns is not None or self.job_status in ("cancelled", "timed_out")


class PhaseReport(NamedTuple):
    """One phase, or one part of a phase that was interrupted."""

    name: str
    start_ns: int
    duration_ns: int | None  # None only if another tool removed it from the JSON
    utilization_mean: float | None
    memory_peak_bytes: int | None  # the highest used memory on any single device
    cpu_cores_mean: float | None = None
    host_memory_peak_bytes: int | None = None
    disk_bytes_per_s: int | None = None
    network_bytes_per_s: int | None = None
    samples: int | None = None  # the number of samples taken during the phase
    utilization_max: float | None = None
    shared_by: tuple[str, ...] | None = None  # the CI steps seen to overlap, and the phases open meanwhile
    host_memory_is_lower_bound: Internal[bool] = False

    @property
    def end_ns(self) -> int:
        """The phase's end time, or its start time if the duration is unknown."""
        return self.start_ns if self.duration_ns is None else self.start_ns + self.duration_ns
