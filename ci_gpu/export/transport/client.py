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
    """HTTP or gRPC. It makes one attempt and keeps the answer, which the SDK's own exporters do not."""

    def send(self, body: bytes, headers: Mapping[str, str]) -> Outcome:
        """One request, which ends within the endpoint's timeout."""


class Client:
    """Adds the headers and the token to each request."""

    def __init__(self, endpoint: Endpoint, environ: Mapping[str, str], clock: Clock) -> None:
        self.endpoint = endpoint
        self._token = BearerToken(endpoint.token_command, environ, clock) if endpoint.token_command else None
        self._transport: Transport | None = None

    def warm_up(self) -> None:
        """Does the slow things early, so that a short job's only batch leaves at once."""
        with contextlib.suppress(UserError):  # `send` will meet it again
            if not self.connect():
                self._headers()

    def abandon(self) -> None:
        """Any thread may call it, when the process is about to end."""
        if self._token:
            self._token.abandon()

    def connect(self) -> Outcome | None:
        """Returns the failure, if any. It comes before encoding, and does not touch the network."""
        try:
            self._transport = self._transport or _open_transport(self.endpoint)
        except UserError as error:
            return Outcome("down", str(error))
        return None

    def send(self, body: bytes) -> Outcome:
        assert self._transport
        try:
            outcome = self._transport.send(body, self._headers())
            if outcome.verdict == "unauthorized" and self._token:
                self._token.forget()
                outcome = self._transport.send(body, self._headers())
        except UserError as error:
            return Outcome("down", str(error))
        return outcome

    def _headers(self) -> Mapping[str, str]:
        bearer = {"authorization": f"Bearer {self._token.get()}"} if self._token else {}
        return {**self.endpoint.headers, **bearer}


def _open_transport(endpoint: Endpoint) -> Transport:
    # The SDK logs a malformed value whole.
    logger = logging.getLogger("opentelemetry")
    logger.handlers = [logging.NullHandler()]
    logger.propagate = False
    for kind in ("certificate", "client_certificate", "client_key"):
        path = getattr(endpoint, kind)
        if path and endpoint.url.startswith("https") and not os.access(path, os.R_OK):
            raise UserError(f"the file that OTEL_EXPORTER_OTLP_{kind.upper()} names cannot be read")
    try:
        importlib.import_module(f"ci_gpu.export.encode.{endpoint.signal}")
        if endpoint.protocol == "grpc":
            from ci_gpu.export.transport.grpc import GrpcTransport

            return GrpcTransport(endpoint)
        from ci_gpu.export.transport.http import HttpTransport

        return HttpTransport(endpoint)
    except ImportError as error:
        raise UserError(f"OpenTelemetry's exporter is not installed: no module {error.name}") from None
    except Exception as error:  # it reads variables of its own, and its message could quote one
        raise UserError(f"OpenTelemetry's exporter did not start: {type(error).__name__}") from None
