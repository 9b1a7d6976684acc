"""The outcome of one request to a receiver, in the same terms for HTTP and gRPC."""

from typing import Literal, NamedTuple

MAX_RETRY_AFTER_S = 3600.0

OutcomeKind = Literal[
    "accepted",
    "busy",  # it may well work in a moment
    "down",  # nothing will get through for now
    "unauthorized",  # nothing will get through without a new token
    "refused",  # perhaps for what this request holds, so others should be tried
    "invalid",  # it will never take this request, but may take others
]


class Outcome(NamedTuple):
    """A receiver's answer, or the lack of one."""

    kind: OutcomeKind
    detail: str = ""  # in ci-gpu's own words: a receiver's may echo a secret
    retry_after_s: float | None = None
    rejected: int = 0  # spans or points that an accepted request lost

    @property
    def is_receivers_failure(self) -> bool:
        """Whether any other request would have failed too."""
        return self.kind in ("busy", "down", "unauthorized")


REFUSED_CONNECTION = Outcome("down", "connection refused")
UNKNOWN_HOST = Outcome("down", "the host's name was not found")
UNTRUSTED = Outcome("down", "its TLS certificate is not trusted")
TLS_FAILED = Outcome("down", "the TLS handshake failed")


def accepted(answer: bytes) -> Outcome:
    """Reads the answer to an accepted request. That for metrics has the same fields as that for spans."""
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

    try:
        rejected = ExportTraceServiceResponse.FromString(answer).partial_success.rejected_spans
    except DecodeError:
        rejected = 0
    return Outcome("accepted", rejected=rejected)


def timed_out(timeout_s: float) -> Outcome:
    """The outcome of a request that got no whole answer in time."""
    return Outcome("down", f"no answer within {timeout_s:g} s")
