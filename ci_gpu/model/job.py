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
    span_attributes: Attributes = {}  # on every span, such as buildkite.*
    signature: tuple[str, ...] = ()  # `ci.identity.job_signature`
    key: str | None = None  # these three are as in `ci.system.Description`
    shard: str | None = None
    attempt: int | None = None


class TraceParent(NamedTuple):
    """The span under which a run's spans go."""

    trace_id: str
    span_id: str
    origin: str  # the variable or rule that gave it
    link_only: bool = False  # ci-gpu has a trace of its own, which links to this span
    trace_state: str | None = None


class WireOptions(NamedTuple):
    """What shapes the spans. It is recorded, so that a batch is the same whenever it is built."""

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
    """How far the export has come, in batches. A lost one is neither sent nor unsent: `last_error` tells."""

    sent: int = 0  # as spans, unless the run sends only metrics
    unsent: int = 0
    rejected_spans: int = 0  # the receiver took the request and dropped these
    last_error: str | None = None
    metrics_sent: int | None = None  # None: the run has no metrics
    metrics_unsent: int | None = None

    @property
    def is_owing(self) -> bool:
        return bool(self.unsent or self.metrics_unsent)
