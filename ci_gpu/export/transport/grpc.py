"""Sends an OTLP request over gRPC, in one attempt with a deadline."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ci_gpu.export.transport import outcome
from ci_gpu.export.transport.endpoint import GRPC_PORT, Endpoint
from ci_gpu.export.transport.outcome import Outcome, OutcomeKind
from ci_gpu.version import __version__

_KINDS_BY_CODE: dict[str, OutcomeKind] = {
    "UNAUTHENTICATED": "unauthorized",
    "UNIMPLEMENTED": "down",
    "INVALID_ARGUMENT": "invalid",
    "ABORTED": "busy",
    "CANCELLED": "busy",
    "DATA_LOSS": "busy",
    "OUT_OF_RANGE": "busy",
    "UNAVAILABLE": "busy",
}
# Maps a phrase in the error's details to an outcome. The first match wins.
_CONNECTION_FAILURES = {
    "connection refused": outcome.REFUSED_CONNECTION,
    "certificate_verify_failed": outcome.UNTRUSTED,
    "verification": outcome.UNTRUSTED,
    "handshake": outcome.TLS_FAILED,
    "failed to connect": Outcome("down", "no gRPC connection could be made"),
}
_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}


class GrpcTransport:
    """Sends requests to one endpoint over gRPC.

    It reads no headers or certificates from the environment, because those may be meant for another host.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        with _quiet_core():
            self._open()

    def send(self, body: bytes, headers: Mapping[str, str]) -> Outcome:
        """Makes one call, and opens a new channel if the receiver is down."""
        import grpc

        # gRPC requires bytes for the value of a header whose name ends in "-bin".
        metadata = tuple(
            (name, value.encode() if name.endswith("-bin") else value) for name, value in headers.items()
        )
        export: Any = self._channel.unary_unary(_METHODS[self._endpoint.signal])
        try:
            return outcome.accepted(export(body, metadata=metadata, timeout=self._endpoint.timeout_s))
        except grpc.RpcError as error:
            failure = _failure(error, self._endpoint)
        # Reopen the channel, because a failed channel would wait out gRPC's own back-off.
        if failure.kind == "down":
            self._channel.close()
            self._open()
        return failure

    def _open(self) -> None:
        import grpc

        endpoint = self._endpoint
        parts = urlsplit(self._endpoint.url)
        compressions = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
        compression = compressions.get(endpoint.compression)
        options = (
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.enable_http_proxy", int(not endpoint.is_local)),
            ("grpc.primary_user_agent", f"ci-gpu/{__version__}"),
        )
        if parts.scheme == "http":
            target = parts.netloc if parts.port else f"{parts.netloc}:{GRPC_PORT}"
            self._channel = grpc.insecure_channel(target, options, compression)
        else:
            credentials = grpc.ssl_channel_credentials(
                root_certificates=_read_if_named(endpoint.certificate),
                private_key=_read_if_named(endpoint.client_key),
                certificate_chain=_read_if_named(endpoint.client_certificate),
            )
            self._channel = grpc.secure_channel(parts.netloc, credentials, options, compression)


def _read_if_named(path: str | None) -> bytes | None:
    return Path(path).read_bytes() if path else None


@contextlib.contextmanager
def _quiet_core() -> Iterator[None]:
    """Stops gRPC's C core, if it starts inside this block, from writing to stderr on a failure or a fork."""
    wanted = {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}
    for name, value in wanted.items():
        os.putenv(name, value)  # bypass os.environ, which is what child processes are given
    try:
        yield
    finally:
        for name in wanted:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)


def _failure(error: Any, endpoint: Endpoint) -> Outcome:
    """Turns a `grpc.RpcError` into an outcome."""
    code = error.code().name
    details = (error.details() or "").lower()
    if code == "DEADLINE_EXCEEDED":
        return outcome.timed_out(endpoint.timeout_s)
    if code == "UNAVAILABLE" and details.startswith(("failed to connect", "dns", "errors resolving")):
        return _connection_failure(details, endpoint)
    if code == "UNIMPLEMENTED" and "status: 404" in details:
        return Outcome("down", "its answer is not gRPC; an HTTP port needs the protocol http/protobuf")
    retry_after_s = _retry_after_s(dict(error.trailing_metadata() or ()))
    usual_kind: OutcomeKind = "refused" if retry_after_s is None else "busy"
    return Outcome(_KINDS_BY_CODE.get(code, usual_kind), f"gRPC {code}", retry_after_s)


def _connection_failure(details: str, endpoint: Endpoint) -> Outcome:
    was_hung_up_on = "socket closed" in details or "connection reset" in details
    if was_hung_up_on and urlsplit(endpoint.url).scheme == "http":
        return Outcome("down", "it closed the connection; a port with TLS needs https://")
    for words, failure in _CONNECTION_FAILURES.items():
        if words in details:
            return failure
    return outcome.UNKNOWN_HOST


def _retry_after_s(trailers: Mapping[str, bytes]) -> float | None:
    """The retry delay that the receiver requests, from either of the two trailers that can carry it."""
    from google.protobuf.message import DecodeError
    from google.rpc import error_details_pb2, status_pb2

    retry = error_details_pb2.RetryInfo()
    with contextlib.suppress(DecodeError):
        retry.ParseFromString(trailers.get("google.rpc.retryinfo-bin", b""))
        for detail in status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
            detail.Unpack(retry)
    delay = retry.retry_delay
    return float(delay.seconds + delay.nanos / 1e9) if retry.HasField("retry_delay") else None
