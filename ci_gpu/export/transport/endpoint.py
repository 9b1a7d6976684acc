"""Finds where each signal goes, from the settings or else from OpenTelemetry's variables.

Messages in this module never include a value, because a URL or a header can contain a secret.
"""

import contextlib
import os
import re
from binascii import b2a_base64
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from ci_gpu.ci.systems import may_inherit_grpc_endpoint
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
    certificate: str | None  # the path of the CA certificates to trust
    client_certificate: str | None  # the path of the client's certificate, for mutual TLS
    client_key: str | None  # the path of the client's private key
    token_command: str | None  # a shell command that prints a bearer token

    @property
    def label(self) -> str:
        """The URL's scheme and host, which are safe to show. Some services put a key in the path or query."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc}"

    @property
    def is_local(self) -> bool:
        """Whether the receiver is on this host, where no proxy could reach it."""
        return bool(re.match(_LOCAL_HOST, urlsplit(self.url).netloc))


class _Variables:
    """Reads OTEL_EXPORTER_OTLP_* variables. Signal-specific ones, like *_TRACES_HEADERS, take precedence."""

    def __init__(self, environ: Mapping[str, str], signal: Signal) -> None:
        self._environ = environ
        self._signal_prefix = f"{_PREFIX}{signal.upper()}_"

    def is_signal_specific(self, option: str) -> bool:
        """Whether the option is set for this signal alone."""
        return bool(self._environ.get(self._signal_prefix + option, "").strip())

    def name(self, option: str) -> str:
        """The name of the variable that gives the option."""
        return (self._signal_prefix if self.is_signal_specific(option) else _PREFIX) + option

    def get(self, option: str) -> str | None:
        """The option's value, or None if it is empty or not set."""
        return self[option] or None

    def __getitem__(self, option: str) -> str:
        return self._environ.get(self.name(option), "").strip()


def find_endpoint(
    signal: Signal, settings: Settings, environ: Mapping[str, str], warn: Warn
) -> Endpoint | None:
    """The signal's receiver, if any. Raises UserError for a URL that cannot be used.

    Credentials are never mixed. ci-gpu's credentials go only to CI_GPU_ENDPOINT, and OpenTelemetry's
    credentials go only to OpenTelemetry's endpoint.
    """
    if why_turned_off(signal, settings, environ):
        return None
    otel = _Variables({} if settings.endpoint else environ, signal)
    if settings.endpoint:
        parts = _split_url(settings.endpoint, "CI_GPU_ENDPOINT", otel)
    elif otel["ENDPOINT"]:
        parts = _split_url(otel["ENDPOINT"], otel.name("ENDPOINT"), otel)
    else:
        return None
    protocol = settings.protocol or _protocol(otel, parts, environ, warn)
    if settings.endpoint:
        headers = _headers(settings.headers or "", "CI_GPU_HEADERS", warn)
        token_command = settings.token_command
    else:
        headers = _headers(otel["HEADERS"], otel.name("HEADERS"), warn)
        token_command = None
    path = parts.path
    if not otel.is_signal_specific("ENDPOINT") and not _is_vllm_url(signal, settings, environ, parts):
        path = path.rstrip("/").removesuffix("/v1/traces") + f"/v1/{signal}"
    host = parts.netloc.rpartition("@")[2]
    return Endpoint(
        signal=signal,
        url=parts._replace(netloc=host, path=path, fragment="").geturl(),
        protocol=protocol,
        headers=_basic_authorization(parts) | headers,
        compression=_compression(otel, warn),
        timeout_s=_timeout_s(otel, warn),
        certificate=_certificate(otel, environ),
        client_certificate=otel.get("CLIENT_CERTIFICATE"),
        client_key=otel.get("CLIENT_KEY"),
        token_command=token_command,
    )


def _is_vllm_url(signal: Signal, settings: Settings, environ: Mapping[str, str], parts: SplitResult) -> bool:
    """Whether the endpoint is the full URL to which vLLM's CI sends spans.

    No path is appended to that URL.
    """
    if signal != "traces" or not parts.path:
        return False
    return settings.endpoint == environ.get("CI_INFRA_OTEL_ENDPOINT", "").strip()


def is_sdk_disabled(environ: Mapping[str, str]) -> bool:
    """Whether OTEL_SDK_DISABLED turns all of OpenTelemetry off."""
    return environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def why_turned_off(signal: Signal, settings: Settings, environ: Mapping[str, str]) -> str | None:
    """Names the OpenTelemetry variable that disables this signal, or returns None if there is none."""
    if is_sdk_disabled(environ):
        return "OTEL_SDK_DISABLED is true"
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    if not settings.endpoint and environ.get(variable, "").strip().lower() == "none":
        return f"{variable} is none"
    return None


def tell_withheld_credentials(settings: Settings, warn: Warn) -> None:
    """Warns about each ci-gpu credential that is set but unused, because CI_GPU_ENDPOINT is not set."""
    if settings.endpoint:
        return
    credentials = {"CI_GPU_HEADERS": settings.headers, "CI_GPU_TOKEN_COMMAND": settings.token_command}
    for variable, value in credentials.items():
        if value:
            warn(f"{variable} is not used: it is only for CI_GPU_ENDPOINT, which is not set")


def _split_url(url: str, variable: str, otel: _Variables) -> SplitResult:
    """Parses the URL that a variable gives, which may lack its scheme. Raises UserError for a bad one."""
    if "://" not in url:
        url = f"{_default_scheme(url, otel)}://{url}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if url.isprintable() and _is_usable(url, parts):
            return parts
    raise UserError(f"{variable}: expected a URL such as https://collector:4318")


def _default_scheme(address: str, otel: _Variables) -> str:
    if otel["INSECURE"].lower() == "true":
        return "http"
    if otel["CERTIFICATE"]:
        return "https"
    return "http" if re.match(_LOCAL_HOST, address) else "https"


def _is_usable(url: str, parts: SplitResult) -> bool:
    """Whether the URL has a scheme, a host and a port to send to. Raises ValueError for a bad port."""
    if parts.scheme not in ("http", "https"):
        return False
    # An @ after the host means that a password with an unescaped / or # was parsed as the host.
    if url.count("@") > parts.netloc.count("@"):
        return False
    if parts.hostname is None or parts.port == 0:
        return False
    return re.fullmatch(r"[\w.:-]+", parts.hostname) is not None


def _protocol(otel: _Variables, parts: SplitResult, environ: Mapping[str, str], warn: Warn) -> str:
    named = otel["PROTOCOL"].lower()
    if not named:
        return "grpc" if _is_agents_grpc_endpoint(otel, parts, environ) else "http/protobuf"
    if named == "grpc":
        return "grpc"
    if named not in ("http", "http/protobuf"):
        warn(f"{otel.name('PROTOCOL')}: expected http/protobuf or grpc; using http/protobuf")
    return "http/protobuf"


def _is_agents_grpc_endpoint(otel: _Variables, parts: SplitResult, environ: Mapping[str, str]) -> bool:
    """Whether the endpoint appears to be inherited from a CI agent that defaults to gRPC."""
    if not otel["ENDPOINT"]:
        return False
    return parts.port == GRPC_PORT and may_inherit_grpc_endpoint(environ)


def _basic_authorization(parts: SplitResult) -> dict[str, str]:
    """The header for the user and password in a URL, if it has any."""
    if not parts.username and not parts.password:
        return {}
    pair = unquote(f"{parts.username}:{parts.password or ''}").encode(errors="replace")
    return {"authorization": "Basic " + b2a_base64(pair, newline=False).decode()}


def _headers(text: str, variable: str, warn: Warn) -> dict[str, str]:
    """Parses `KEY=VALUE` entries, separated by commas or newlines. Bad entries are reported and skipped."""
    headers = {}
    entries = filter(str.strip, re.split(r"[,\r\n]", text))
    for position, entry in enumerate(entries, start=1):
        name, equals, value = (unquote(part).strip() for part in entry.partition("="))
        if equals and _is_valid_header(name, value):
            headers[name.lower()] = value
        else:
            warn(f"{variable}: entry {position} is not KEY=VALUE in printable ASCII, and is left out")
    return headers


def _is_valid_header(name: str, value: str) -> bool:
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        return False
    return value.isascii() and value.isprintable()


def _compression(otel: _Variables, warn: Warn) -> str:
    named = otel["COMPRESSION"].lower()
    if not named:
        return "gzip"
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
    if milliseconds == 0:  # OpenTelemetry's way to say "no limit"
        return timeouts.LONGEST_REQUEST_S
    return min(milliseconds / 1000, timeouts.LONGEST_REQUEST_S)


def _certificate(otel: _Variables, environ: Mapping[str, str]) -> str | None:
    """The path of the CA certificates to trust: OpenTelemetry's setting, or else the job's CA bundle."""
    if otel["CERTIFICATE"]:
        return otel["CERTIFICATE"]
    paths = (environ.get(name, "") for name in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"))
    return next(filter(os.path.isfile, paths), None)
