"""Where things go, given the settings and OpenTelemetry's variables."""

import pytest

from ci_gpu.export import diagnose
from ci_gpu.export.options import find_destinations, wire_options
from ci_gpu.model.units import MIB
from ci_gpu.settings.declarations import Settings
from tests.export.rig import SECRET
from tests.support.receiver import Receiver

URL = "http://collector:4318"


def otel(**options):
    return {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in options.items()}


def destinations(environ, **settings):
    return find_destinations(Settings(**settings), environ, pytest.fail, metrics=True)


@pytest.mark.parametrize(
    ("environ", "endpoint", "traces", "metrics"),
    [
        (otel(ENDPOINT=f" {URL}/ "), None, f"{URL}/v1/traces", f"{URL}/v1/metrics"),
        (otel(TRACES_ENDPOINT=f"{URL}/in"), None, f"{URL}/in", None),
        (otel(ENDPOINT=URL, TRACES_ENDPOINT="https://b/in"), None, "https://b/in", f"{URL}/v1/metrics"),
        (otel(TRACES_ENDPOINT="https://b/in"), URL, f"{URL}/v1/traces", f"{URL}/v1/metrics"),
        ({}, f"{URL}/otlp/v1/traces?k=1", f"{URL}/otlp/v1/traces?k=1", f"{URL}/otlp/v1/metrics?k=1"),
        ({}, "localhost:4318", "http://localhost:4318/v1/traces", "http://localhost:4318/v1/metrics"),
        ({}, "collector", "https://collector/v1/traces", "https://collector/v1/metrics"),
        (otel(ENDPOINT="b:1", INSECURE="TRUE"), None, "http://b:1/v1/traces", "http://b:1/v1/metrics"),
        ({"CI_INFRA_OTEL_ENDPOINT": f"{URL}/in"}, f"{URL}/in", f"{URL}/in", f"{URL}/in/v1/metrics"),
        ({"OTEL_SDK_DISABLED": "True"}, URL, None, None),
        (otel(ENDPOINT="", HEADERS="a=b"), None, None, None),
    ],
)
def test_urls(environ, endpoint, traces, metrics):
    found = destinations(environ, endpoint=endpoint)
    assert [signal and signal.url for signal in (found.traces, found.metrics)] == [traces, metrics]


def test_the_timeout_is_in_milliseconds_and_a_signals_own_variable_wins():
    environ = otel(
        ENDPOINT=URL, TIMEOUT="2500", TRACES_PROTOCOL="GRPC", HEADERS="a=1", TRACES_HEADERS="B = x%20y=,"
    )
    traces, metrics = destinations(environ)[:2]
    assert (traces.timeout_s, traces.protocol, traces.headers) == (2.5, "grpc", {"b": "x y="})
    assert (metrics.protocol, metrics.headers) == ("http/protobuf", {"a": "1"})


def test_a_buildkite_agents_endpoint_on_the_grpc_port_is_grpc():
    environ = otel(TRACES_ENDPOINT="http://collector:4317")
    assert destinations(environ).traces.protocol == "http/protobuf"
    assert destinations(environ | {"BUILDKITE_JOB_ID": "1"}).traces.protocol == "grpc"


@pytest.mark.parametrize(
    ("name", "value", "exporting"),
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", f"ftp://{SECRET}", False),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", f"https://{SECRET}/x@collector", False),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", f"https://user:{SECRET}", False),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", f"Bearer {SECRET}", False),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"Authorization: Bearer {SECRET}==", True),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"a={SECRET}%0d%0ab", True),
        *[(f"OTEL_EXPORTER_OTLP_{name}", SECRET, True) for name in ("PROTOCOL", "TIMEOUT", "COMPRESSION")],
        ("OTEL_RESOURCE_ATTRIBUTES", f"a=b,{SECRET}", True),
    ],
)
def test_a_bad_variable_is_named_and_its_value_is_not(name, value, exporting):
    warnings = []
    wire = wire_options(Settings(), otel(ENDPOINT=URL) | {name: value}, warnings.append)
    (warning,) = warnings
    assert warning.startswith(name)
    assert SECRET not in warning + str(wire)
    assert wire.exporting == exporting


@pytest.mark.parametrize(
    ("environ", "setting", "expected"),
    [
        ({}, None, 2 * MIB),
        ({}, 0, None),
        ({"CI_INFRA_TRACE_ID": "a"}, None, None),
        ({"CI_INFRA_TRACE_ID": "a"}, 9, 9),
    ],
)
def test_the_trace_budget(environ, setting, expected):
    assert (
        wire_options(Settings(trace_budget_bytes=setting), environ, pytest.fail).trace_budget_bytes
        == expected
    )


@pytest.mark.parametrize(("compression", "encoding"), [("", "gzip"), ("Deflate", "deflate"), ("none", None)])
def test_compression(receiver, compression, encoding):
    assert diagnose.try_endpoint(Settings(), otel(ENDPOINT=receiver.url, COMPRESSION=compression)).ok
    assert receiver.requests[0].headers.get("content-encoding") == encoding


def test_a_urls_password_becomes_a_header_and_is_not_shown(receiver):
    url = receiver.url.replace("://", "://user:p%40ss@") + f"/{SECRET}"
    result = diagnose.try_endpoint(Settings(endpoint=url), {})
    assert result[:3] == (receiver.url, "http/protobuf", True)
    assert receiver.requests[0].headers["authorization"] == "Basic dXNlcjpwQHNz"


def test_the_diagnosis_names_the_cause(either_receiver):
    settings = Settings(endpoint=either_receiver.url, protocol=either_receiver.protocol)
    either_receiver.go_down()
    assert diagnose.try_endpoint(settings, {})[2:] == (False, "connection refused")
    assert "CI_GPU_ENDPOINT" in diagnose.try_endpoint(Settings(endpoint="no url"), {}).detail
    assert diagnose.try_endpoint(Settings(), {}) is None


def test_a_local_endpoint_is_not_asked_of_the_proxy(either_receiver, receiver, monkeypatch):
    monkeypatch.setenv("http_proxy", receiver.url)
    monkeypatch.setenv("no_proxy", "")
    assert diagnose.try_endpoint(
        Settings(endpoint=either_receiver.url, protocol=either_receiver.protocol), {}
    ).ok
    assert (len(either_receiver.requests), receiver.requests) == (1, [])


def test_metrics_can_go_alone(receiver, make_rig):
    rig = make_rig(otel(METRICS_ENDPOINT=f"{receiver.url}/v1/metrics"), metrics=True)
    rig.sample()
    rig.finish()
    assert (len(receiver.points("hw.power")), receiver.spans(), rig.on_disk().unsent) == (2, [], 0)


def test_a_header_that_grpc_takes_for_binary_is_sent(either_receiver, rig_for):
    rig = rig_for(either_receiver, headers="key-bin=abc")
    rig.sample()
    rig.finish()
    assert either_receiver.requests[0].headers["key-bin"] in ("abc", b"abc")


def test_http_to_a_grpc_port_is_told_which_protocol_to_use():
    with Receiver("grpc") as receiver:
        assert "needs the protocol grpc" in diagnose.try_endpoint(Settings(endpoint=receiver.url), {}).detail
