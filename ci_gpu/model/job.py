"""The CI job that a run belongs to, and how that run is exported."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

Attributes = Mapping[str, str | int | bool]
JobStatus = Literal["success", "failure", "cancelled"]


class Job(NamedTuple):
    """The CI job that a run belongs to."""

    host: str
    system: str | None = None
    id: str | None = None
    name: str | None = None
    url: str | None = None
    resource: Attributes = {}  # cicd.*, vcs.*, host.*, container.*
    span_attributes: Attributes = {}  # the CI system's own, which go on every span
    signature: tuple[str, ...] = ()  # tells this job's runs from another job's in one directory
    key: str | None = None  # the same for every run of this job; runs are compared by it
    shard: str | None = None  # which of the job's parallel parts this is
    attempt: int | None = None  # counts the CI system's retries


class TraceParent(NamedTuple):
    """The span under which a run's spans go."""

    trace_id: str
    span_id: str
    origin: str  # the variable or rule that gave it
    link_only: bool = False  # ci-gpu has a trace of its own, which links to this span
    trace_state: str | None = None


class WireOptions(NamedTuple):
    """The settings that shape the spans. They are recorded, so that a batch can be built again later."""

    exporting: bool = False  # whether the run had anywhere to send to
    batch_interval_ns: int = 30_000_000_000
    export_interval_ns: int | None = None
    trace_budget_bytes: int | None = None
    metrics: bool = False
    test_spans: bool = False
    resource: Attributes = {}  # from OTEL_RESOURCE_ATTRIBUTES and OTEL_SERVICE_NAME
    only_metrics: bool = False  # it had somewhere to send those, and nowhere to send spans
    named_spans: bool = False


class Delivery(NamedTuple):
    """How many batches a run has sent, and how many it has yet to send.

    A batch that was lost for good is in neither count, and `last_error` says why.
    """

    sent: int = 0  # as spans, unless the run sends only metrics
    unsent: int = 0
    rejected_spans: int = 0  # the receiver took the request and dropped these
    last_error: str | None = None
    metrics_sent: int | None = None  # None: the run has no metrics
    metrics_unsent: int | None = None

    @property
    def is_owing(self) -> bool:
        """Whether any batch has yet to be sent."""
        return bool(self.unsent or self.metrics_unsent)
