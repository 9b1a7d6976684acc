"""One signal's connection to its receiver. OpenTelemetry is loaded when the client is first used."""

import contextlib
import importlib
import logging
import os
from collections.abc import Mapping
from typing import Protocol

from ci_gpu.export.transport.auth import BearerToken
from ci_gpu.export.transport.endpoint import Endpoint
from ci_gpu.export.transport.outcome import Outcome
from ci_gpu.model.errors import UserError
from ci_gpu.system.clock import Clock


class Transport(Protocol):
    """Sends requests over HTTP or gRPC. Unlike the SDK's exporters, a transport returns the response."""

    def send(self, body: bytes, headers: Mapping[str, str]) -> Outcome:
        """Makes one attempt at a request, which ends within the endpoint's timeout."""


class Client:
    """Sends requests to one endpoint, with its headers and its token."""

    def __init__(self, endpoint: Endpoint, environ: Mapping[str, str], clock: Clock) -> None:
        self.endpoint = endpoint
        self._token = BearerToken(endpoint.token_command, environ, clock) if endpoint.token_command else None
        self._transport: Transport | None = None

    def warm_up(self) -> None:
        """Loads the libraries and fetches the token early, so that a short job's batch is not delayed."""
        with contextlib.suppress(UserError):  # `send` will hit the same error, and report it
            if not self.connect():
                self._headers()

    def abandon(self) -> None:
        """Kills the token command when ci-gpu is about to exit. Any thread may call this."""
        if self._token:
            self._token.abandon()

    def connect(self) -> Outcome | None:
        """Sets the transport up, without touching the network. Returns the failure, if there is one."""
        if self._transport:
            return None
        try:
            self._transport = _open_transport(self.endpoint)
        except UserError as error:
            return Outcome("down", str(error))
        return None

    def send(self, body: bytes) -> Outcome:
        """Sends a request, retrying once with a new token if it is unauthorized. Call `connect` first."""
        assert self._transport
        try:
            outcome = self._transport.send(body, self._headers())
            if outcome.kind == "unauthorized" and self._token:
                self._token.forget()
                outcome = self._transport.send(body, self._headers())
        except UserError as error:
            return Outcome("down", str(error))
        return outcome

    def _headers(self) -> Mapping[str, str]:
        bearer = {"authorization": f"Bearer {self._token.get()}"} if self._token else {}
        return {**self.endpoint.headers, **bearer}


def _open_transport(endpoint: Endpoint) -> Transport:
    """Loads OpenTelemetry, and makes the endpoint's transport. Raises UserError if that fails."""
    # Silence the SDK's logger, which would print malformed values that may be secrets.
    logger = logging.getLogger("opentelemetry")
    logger.handlers = [logging.NullHandler()]
    logger.propagate = False
    if endpoint.url.startswith("https"):
        _check_tls_files(endpoint)
    try:
        # Import the encoder here, so that a missing library is reported as this endpoint's failure.
        importlib.import_module(f"ci_gpu.export.encode.{endpoint.signal}")
        if endpoint.protocol == "grpc":
            from ci_gpu.export.transport.grpc import GrpcTransport

            return GrpcTransport(endpoint)
        from ci_gpu.export.transport.http import HttpTransport

        return HttpTransport(endpoint)
    except ImportError as error:
        raise UserError(f"OpenTelemetry's exporter is not installed: no module {error.name}") from None
    # The library reads environment variables and its message could quote one, so report only the type.
    except Exception as error:
        raise UserError(f"OpenTelemetry's exporter did not start: {type(error).__name__}") from None


def _check_tls_files(endpoint: Endpoint) -> None:
    paths = {
        "CERTIFICATE": endpoint.certificate,
        "CLIENT_CERTIFICATE": endpoint.client_certificate,
        "CLIENT_KEY": endpoint.client_key,
    }
    for option, path in paths.items():
        if path and not os.access(path, os.R_OK):
            raise UserError(f"the file that OTEL_EXPORTER_OTLP_{option} names cannot be read")
