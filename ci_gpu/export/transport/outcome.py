"""The outcome of one request to a receiver, in the same terms for HTTP and gRPC."""

from typing import Literal, NamedTuple

MAX_RETRY_AFTER_S = 3600.0

OutcomeKind = Literal[
    "accepted",
    "busy",  # a retry is likely to succeed soon
    "down",  # no request will succeed for now
    "unauthorized",  # no request will succeed without a new token
    "refused",  # possibly because of this request's content, so other requests should be tried
    "invalid",  # this request will never be accepted, but others may be
]


class Outcome(NamedTuple):
    """A receiver's answer, or the lack of one."""

    kind: OutcomeKind
    detail: str = ""  # written by ci-gpu, because the receiver's own message may echo a secret
    retry_after_s: float | None = None
    rejected: int = 0  # the number of spans or points that the receiver dropped from an accepted request

    @property
    def is_receivers_failure(self) -> bool:
        """Whether any other request would have failed too."""
        return self.kind in ("busy", "down", "unauthorized")


REFUSED_CONNECTION = Outcome("down", "connection refused")
UNKNOWN_HOST = Outcome("down", "the host's name was not found")
UNTRUSTED = Outcome("down", "its TLS certificate is not trusted")
TLS_FAILED = Outcome("down", "the TLS handshake failed")


def accepted(answer: bytes) -> Outcome:
    """Parses the response to an accepted request. Metrics and trace responses have the same layout."""
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

    try:
        rejected = ExportTraceServiceResponse.FromString(answer).partial_success.rejected_spans
    except DecodeError:
        rejected = 0
    return Outcome("accepted", rejected=rejected)


def timed_out(timeout_s: float) -> Outcome:
    """The outcome of a request that got no complete response in time."""
    return Outcome("down", f"no answer within {timeout_s:g} s")
