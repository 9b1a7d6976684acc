"""Sends an OTLP request over HTTP, in one attempt with a deadline."""

import contextlib
import gzip
import socket
import ssl
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from http.client import BadStatusLine
from http.client import responses as phrases
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter

from ci_gpu.export.transport import outcome
from ci_gpu.export.transport.endpoint import GRPC_PORT, Endpoint
from ci_gpu.export.transport.outcome import Outcome, OutcomeKind
from ci_gpu.version import __version__

_MAX_RESPONSE_BYTES = 1 << 16
_COMPRESSION_LEVEL = 3  # higher levels take twice the time to save a few percent
# How the 400 of the Collector, Jaeger or any Go server starts, if the port has TLS.
_GO_NEEDS_TLS = b"Client sent an HTTP request to an HTTPS server"
_KINDS_BY_STATUS: dict[int, OutcomeKind] = {
    400: "invalid",
    401: "unauthorized",
    404: "down",
    405: "down",
    407: "down",
    408: "busy",
    415: "down",
    429: "busy",
    502: "busy",
    503: "busy",
    504: "busy",
}


class HttpTransport:
    """Sends requests to one endpoint over HTTP.

    It reads no headers or certificates from the environment, because those may be meant for another host.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._adapter = _DeadlineAdapter()
        self._headers: Mapping[str, str] | None = None  # those with which `_prepare` was last called
        self._request = requests.PreparedRequest()
        self._options: Mapping[str, Any] = {}

    def send(self, body: bytes, headers: Mapping[str, str]) -> Outcome:
        """Posts one request, and aborts the response at the endpoint's timeout."""
        endpoint = self._endpoint
        body = _compressed(body, endpoint.compression)
        with self._adapter.deadline(endpoint.timeout_s) as expired:
            try:
                answer = self._post(body, headers)
            except Exception as error:  # requests, urllib3, http.client and ssl each raise their own types
                answer = _failure(error, endpoint)
            # A truncated response can look complete, so check the deadline even after a success.
            return outcome.timed_out(endpoint.timeout_s) if expired.is_set() else answer

    def _post(self, body: bytes, headers: Mapping[str, str]) -> Outcome:
        if headers != self._headers:
            self._prepare(headers)
        self._request.prepare_body(body, files=None)
        # Unlike a session, an adapter follows no redirect, which would take the headers to another host.
        with self._adapter.send(self._request, timeout=self._endpoint.timeout_s, **self._options) as response:
            return _outcome_of(response)

    def _prepare(self, headers: Mapping[str, str]) -> None:
        """Works out all of a request but its body. Doing so only once saves two fifths of a request's CPU."""
        endpoint = self._endpoint
        session = requests.Session()
        session.trust_env = not endpoint.is_local  # use the environment's proxy, except for a local receiver
        session.auth = lambda request: request  # stops ~/.netrc from replacing the Authorization header
        session.cert = endpoint.client_certificate
        if endpoint.client_certificate and endpoint.client_key:
            session.cert = (endpoint.client_certificate, endpoint.client_key)
        session.headers.update(
            {"Content-Type": "application/x-protobuf", "User-Agent": f"ci-gpu/{__version__}"}
        )
        if endpoint.compression != "none":
            session.headers["Content-Encoding"] = endpoint.compression
        self._request = session.prepare_request(requests.Request("POST", endpoint.url, dict(headers)))
        self._options = session.merge_environment_settings(
            self._request.url, proxies={}, stream=True, verify=endpoint.certificate or True, cert=None
        )
        self._headers = dict(headers)


def _compressed(body: bytes, compression: str) -> bytes:
    if compression == "gzip":
        return gzip.compress(body, _COMPRESSION_LEVEL)
    if compression == "deflate":
        return zlib.compress(body, _COMPRESSION_LEVEL)
    return body


class _DeadlineAdapter(HTTPAdapter):
    """An adapter that shuts the socket down at a deadline.

    A socket's own timeout restarts with each byte, so it never stops a response that trickles in.
    """

    _socket: socket.socket | None = None

    @contextlib.contextmanager
    def deadline(self, timeout_s: float) -> Iterator[threading.Event]:
        """Applies a timeout to the request in this block. Yields an event that is set when the time is up."""
        self._expired = threading.Event()
        timer = threading.Timer(timeout_s, self._abort)
        timer.daemon = True
        timer.start()
        try:
            yield self._expired
        finally:
            timer.cancel()
            self._socket = None

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Makes the pool's connections register their socket with the adapter before awaiting a response.

        This is the only hook that receives the connection pool in every release of requests.
        """
        super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call]
        adapter = self

        def getresponse(connection: Any) -> Any:
            adapter._socket = connection.sock
            if adapter._expired.is_set():
                adapter._abort()
            return base.getresponse(connection)

        base = type(conn).ConnectionCls
        if conn.ConnectionCls is base:
            conn.ConnectionCls = type(base.__name__, (base,), {"getresponse": getresponse})

    def _abort(self) -> None:
        self._expired.set()
        open_socket = self._socket
        if isinstance(open_socket, socket.socket):
            with contextlib.suppress(OSError):
                # Shut down the raw socket, bypassing the TLS layer, which another thread's read is using.
                socket.socket.shutdown(open_socket, socket.SHUT_RDWR)


def _outcome_of(response: requests.Response) -> Outcome:
    """Turns an HTTP response into an outcome.

    A refusal is not read to its end. A server that refuses before it has read the request resets the
    connection there, and that error would hide the refusal.
    """
    status = response.status_code
    detail = f"HTTP {status} {phrases.get(status, '')}".strip()
    if status == 400 and response.raw.read(len(_GO_NEEDS_TLS)) == _GO_NEEDS_TLS:
        return Outcome("down", "this port has TLS, so the URL needs https://")
    if status >= 400:
        return Outcome(_KINDS_BY_STATUS.get(status, "refused"), detail, _retry_after_s(response))
    if not 200 <= status < 300:
        return Outcome("down", f"{detail}; redirects are not followed")
    body = response.raw.read(_MAX_RESPONSE_BYTES, decode_content=True)
    if response.headers.get("Content-Type", "").startswith("text/html") and b"<html" in body.lower():
        return Outcome("down", "it answered with a web page, so it is no OTLP receiver")
    return outcome.accepted(body)


def _retry_after_s(response: requests.Response) -> float | None:
    """The delay that Retry-After requests. The header holds either a number of seconds or a date."""
    text = response.headers.get("Retry-After", "").strip()
    with contextlib.suppress(OverflowError, ValueError):
        if text.replace(".", "", 1).isdecimal():
            return float(text)
        if date := parsedate_tz(text):
            return max(0.0, mktime_tz(date) - time.time())
    return None


def _failure(error: Exception, endpoint: Endpoint) -> Outcome:
    """Turns a request's exception into an outcome, described in ci-gpu's own words."""
    causes = _chain_of_causes(error)
    root_cause = causes[-1]
    via_proxy = " (through the proxy)" if isinstance(error, requests.exceptions.ProxyError) else ""
    for kind, known in (
        (ssl.SSLCertVerificationError, outcome.UNTRUSTED),
        (ssl.SSLError, outcome.TLS_FAILED),
        (ConnectionRefusedError, outcome.REFUSED_CONNECTION),
        (socket.gaierror, outcome.UNKNOWN_HOST),
        (TimeoutError, outcome.timed_out(endpoint.timeout_s)),
    ):
        if any(isinstance(cause, kind) for cause in causes):
            return known._replace(detail=known.detail + via_proxy)
    if urlsplit(endpoint.url).port == GRPC_PORT:
        return Outcome("down", f"no HTTP answer; port {GRPC_PORT} usually needs the protocol grpc")
    if isinstance(root_cause, ConnectionError):
        return Outcome("busy", "the connection was reset" + via_proxy)
    if any(isinstance(cause, BadStatusLine) for cause in causes):
        return Outcome("down", "its answer is not HTTP; a gRPC port needs the protocol grpc")
    reason = getattr(root_cause, "strerror", None) or type(root_cause).__name__
    return Outcome("down", f"the request failed: {reason}{via_proxy}")


def _chain_of_causes(error: BaseException) -> list[BaseException]:
    """The error, then the one that led to it, and so on."""
    causes = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    return causes
