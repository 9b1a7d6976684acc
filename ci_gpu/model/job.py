"""The CI job that a run belongs to, and how that run is exported."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

Attributes = Mapping[str, str | int | bool]
JobStatus = Literal["success", "failure", "cancelled", "timed_out"]
# The origins of a time limit, besides the names of the CI systems.
GIVEN_BY_USER = "setting"  # nothing may enforce this limit
GIVEN_BY_WRAPPER = "timeout"
STATUS_OF_ENDED_JOB = 1  # replaces the status 0 of a command that ci-gpu has ended


class Job(NamedTuple):
    """The CI job that a run belongs to."""

    host: str
    system: str | None = None  # the name of the CI system; None outside CI
    id: str | None = None
    name: str | None = None
    url: str | None = None
    resource: Attributes = {}  # OpenTelemetry resource attributes: cicd.*, vcs.*, host.*, container.*
    span_attributes: Attributes = {}  # attributes specific to the CI system, which are set on every span
    signature: tuple[str, ...] = ()  # distinguishes the runs of different jobs that share a directory
    key: str | None = None  # the same for every run of this job; runs with equal keys are compared
    shard: str | None = None  # which of the job's parallel parts this is
    attempt: int | None = None  # a number that increases each time the CI system retries the job


class TimeLimit(NamedTuple):
    """How long a job may run."""

    duration_ns: int
    used_before_ns: int  # how much of that time had passed when the run began
    origin: str  # the name of a CI system, `GIVEN_BY_USER` or `GIVEN_BY_WRAPPER`

    @property
    def left_ns(self) -> int:
        """The time from the run's start until the limit is reached."""
        return self.duration_ns - self.used_before_ns


class Leftover(NamedTuple):
    """A process of the job that still held a device at the job's end."""

    pid: int
    name: str
    memory_bytes: int | None = None  # on all devices together


class TraceParent(NamedTuple):
    """The parent span of a run's spans."""

    trace_id: str
    span_id: str
    origin: str  # the variable or rule that the ids came from
    link_only: bool = False  # ci-gpu starts its own trace, and links to this span instead of nesting under it
    trace_state: str | None = None


class WireOptions(NamedTuple):
    """The settings that shape the spans. They are recorded, so that a batch can be built again later."""

    exporting: bool = False  # whether the run had an export destination
    batch_interval_ns: int = 30_000_000_000
    export_interval_ns: int | None = None
    trace_budget_bytes: int | None = None
    metrics: bool = False
    test_spans: bool = False
    resource: Attributes = {}  # from OTEL_RESOURCE_ATTRIBUTES and OTEL_SERVICE_NAME
    only_metrics: bool = False  # the run had a destination for metrics, but not for spans
    named_spans: bool = False


class Delivery(NamedTuple):
    """How many of a run's batches have been sent, and how many remain to be sent.

    A batch that was permanently lost is in neither count, and `last_error` gives the reason.
    """

    sent: int = 0  # batches of spans, or batches of metrics if the run sends only metrics
    unsent: int = 0
    rejected_spans: int = 0  # spans that the receiver dropped although it accepted the request
    last_error: str | None = None
    metrics_sent: int | None = None  # batches of metrics; None if the run does not export metrics
    metrics_unsent: int | None = None

    @property
    def has_unsent(self) -> bool:
        """Whether any batch has yet to be sent."""
        return bool(self.unsent or self.metrics_unsent)
