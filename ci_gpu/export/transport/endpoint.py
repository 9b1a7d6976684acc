"""Where each signal goes, from the settings or else from OpenTelemetry's variables.

No message here repeats a value: a URL or a header can hold a secret.
"""

import os
import re
from binascii import b2a_base64
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.units import parse_number
from ci_gpu.recording.checkpoint import Signal
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import Settings

GRPC_PORT = 4317
_PREFIX = "OTEL_EXPORTER_OTLP_"
_LOCAL_HOST = r"(localhost|127\.0\.0\.1|\[::1\])(:|/|$)"


class Endpoint(NamedTuple):
    """One signal's receiver, and how to reach it."""

    signal: Signal
    url: str  # without a user or password
    protocol: str
    headers: Mapping[str, str]  # names in lower case
    compression: str
    timeout_s: float  # for a whole request
    certificate: str | None
    client_certificate: str | None
    client_key: str | None
    token_command: str | None

    @property
    def label(self) -> str:
        """Safe to show. Some services put their key in the path or the query."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc}"

    @property
    def is_local(self) -> bool:
        """If so, no proxy could reach it."""
        return bool(re.match(_LOCAL_HOST, urlsplit(self.url).netloc))


class _Variables:
    """OTEL_EXPORTER_OTLP_*, where a signal's own form wins."""

    def __init__(self, environ: Mapping[str, str], signal: Signal) -> None:
        self._environ = environ
        self._own_prefix = f"{_PREFIX}{signal.upper()}_"

    def is_own(self, option: str) -> bool:
        return bool(self._environ.get(self._own_prefix + option, "").strip())

    def name(self, option: str) -> str:
        return (self._own_prefix if self.is_own(option) else _PREFIX) + option

    def __getitem__(self, option: str) -> str:
        return self._environ.get(self.name(option), "").strip()


def find_endpoint(
    signal: Signal, settings: Settings, environ: Mapping[str, str], warn: Warn
) -> Endpoint | None:
    """The signal's receiver, if any. Raises UserError for a URL that cannot be used.

    Credentials never cross: ci-gpu's go only to CI_GPU_ENDPOINT, and OpenTelemetry's only to its endpoint.
    """
    if why_turned_off(signal, settings, environ):
        return None
    otel = _Variables({} if settings.endpoint else environ, signal)
    if not (settings.endpoint or otel["ENDPOINT"]):
        return None
    parts = _split_url(settings.endpoint, otel)
    protocol = settings.protocol or _protocol(otel, parts, environ, warn)
    if settings.endpoint:
        headers = _headers(settings.headers or "", "CI_GPU_HEADERS", warn)
        token_command = settings.token_command
    else:
        headers = _headers(otel["HEADERS"], otel.name("HEADERS"), warn)
        token_command = None
    path = parts.path
    is_vllms = signal == "traces" and settings.endpoint == environ.get("CI_INFRA_OTEL_ENDPOINT", "").strip()
    if not (otel.is_own("ENDPOINT") or (is_vllms and path)):  # those two are full URLs
        path = path.rstrip("/").removesuffix("/v1/traces") + f"/v1/{signal}"
    return Endpoint(
        signal,
        parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path, fragment="").geturl(),
        protocol,
        _basic_authorization(parts) | headers,
        _compression(otel, warn),
        _timeout_s(otel, warn),
        otel["CERTIFICATE"] or _trusted_bundle(environ),
        otel["CLIENT_CERTIFICATE"] or None,
        otel["CLIENT_KEY"] or None,
        token_command,
    )


def is_sdk_disabled(environ: Mapping[str, str]) -> bool:
    return environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def why_turned_off(signal: Signal, settings: Settings, environ: Mapping[str, str]) -> str | None:
    """Names the variable of OpenTelemetry's that forbids sending this signal, if one does."""
    if is_sdk_disabled(environ):
        return "OTEL_SDK_DISABLED is true"
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    if not settings.endpoint and environ.get(variable, "").strip().lower() == "none":
        return f"{variable} is none"
    return None


def tell_withheld_credentials(settings: Settings, warn: Warn) -> None:
    """Names each of ci-gpu's own credentials that is set, and has no endpoint of ci-gpu's own to go to."""
    if settings.endpoint:
        return
    credentials = {"CI_GPU_HEADERS": settings.headers, "CI_GPU_TOKEN_COMMAND": settings.token_command}
    for variable, value in credentials.items():
        if value:
            warn(f"{variable} is not used: it is only for CI_GPU_ENDPOINT, which is not set")


def _split_url(own_url: str | None, otel: _Variables) -> SplitResult:
    url = own_url or otel["ENDPOINT"]
    if "://" not in url:
        is_local = re.match(_LOCAL_HOST, url) and not otel["CERTIFICATE"]
        url = ("http://" if is_local or otel["INSECURE"].lower() == "true" else "https://") + url
    try:
        parts = urlsplit(url)
        # An @ after the host means that a password with a bare / or # in it was taken for the host.
        has_stray_at = url.count("@") > parts.netloc.count("@")
        has_host = re.fullmatch(r"[\w.:-]+", parts.hostname or "") and not has_stray_at
        if parts.scheme in ("http", "https") and has_host and parts.port != 0 and url.isprintable():
            return parts
    except ValueError:
        pass
    name = "CI_GPU_ENDPOINT" if own_url else otel.name("ENDPOINT")
    raise UserError(f"{name}: expected a URL such as https://collector:4318")


def _protocol(otel: _Variables, parts: SplitResult, environ: Mapping[str, str], warn: Warn) -> str:
    named = otel["PROTOCOL"].lower()
    # A Buildkite agent passes its own endpoint on to the job, and its own default is gRPC.
    from_agent = "BUILDKITE_JOB_ID" in environ and otel["ENDPOINT"] and parts.port == GRPC_PORT
    if named == "grpc" or (from_agent and not named):
        return "grpc"
    if named not in ("", "http", "http/protobuf"):
        warn(f"{otel.name('PROTOCOL')}: expected http/protobuf or grpc; using http/protobuf")
    return "http/protobuf"


def _basic_authorization(parts: SplitResult) -> dict[str, str]:
    if not (parts.username or parts.password):
        return {}
    pair = unquote(f"{parts.username}:{parts.password or ''}").encode(errors="replace")
    return {"authorization": "Basic " + b2a_base64(pair, newline=False).decode()}


def _headers(text: str, variable: str, warn: Warn) -> dict[str, str]:
    headers = {}
    for position, entry in enumerate(filter(str.strip, re.split(r"[,\r\n]", text)), start=1):
        name, equals, value = (unquote(part).strip() for part in entry.partition("="))
        if equals and re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.isascii() and value.isprintable():
            headers[name.lower()] = value
        else:
            warn(f"{variable}: entry {position} is not KEY=VALUE in printable ASCII, and is left out")
    return headers


def _compression(otel: _Variables, warn: Warn) -> str:
    named = otel["COMPRESSION"].lower() or "gzip"
    if named in ("gzip", "deflate", "none"):
        return named
    warn(f"{otel.name('COMPRESSION')}: expected gzip, deflate or none; using gzip")
    return "gzip"


def _timeout_s(otel: _Variables, warn: Warn) -> float:
    if not otel["TIMEOUT"]:
        return timeouts.REQUEST_S
    try:
        milliseconds = parse_number(otel["TIMEOUT"])
    except UserError:
        warn(f"{otel.name('TIMEOUT')}: expected a number of milliseconds; using the default")
        return timeouts.REQUEST_S
    return min(
        milliseconds / 1000 or timeouts.LONGEST_REQUEST_S, timeouts.LONGEST_REQUEST_S
    )  # 0 means no limit


def _trusted_bundle(environ: Mapping[str, str]) -> str | None:
    paths = (environ.get(name, "") for name in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"))
    return next(filter(os.path.isfile, paths), None)
