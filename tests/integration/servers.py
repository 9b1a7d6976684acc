"""The real OpenTelemetry Collector and the real Jaeger, on loopback."""

import json
import subprocess
import urllib.parse
import urllib.request

import yaml
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.collector import accepts, free_ports
from tests.support.program import ROOT, need_program
from tests.support.receiver import make_certificates, points_in, spans_in
from tests.support.waiting import TIMEOUT_S, wait_for

COLLECTOR_CONFIG = ROOT / "clickhouse" / "collector.yaml"
TOKEN = "hunter2-s3cret"
_LENGTH_BYTES = 4  # the file exporter writes each message's length before it


class Server:
    """A program that takes its configuration as YAML, and listens on these ports."""

    def __init__(self, name, folder, config, ports, env):
        self._config = folder / f"{name}.yaml"
        self._config.write_text(yaml.safe_dump(config))
        self._program = need_program(name)
        self._log = folder / f"{name}.log"
        self._ports = ports
        self._env = env

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def start(self):
        with self._log.open("wb") as log:
            command = [self._program, "--config", self._config]
            self._process = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)
        try:
            wait_for(self._is_ready, f"{self._program} to start")
        except AssertionError:
            self.__exit__()
            raise

    def stop(self):
        """Returns once the server has finished its requests and written its files."""
        self._process.terminate()
        assert self._process.wait(TIMEOUT_S) == 0, self._log.read_text()

    def _is_ready(self):
        assert self._process.poll() is None, self._log.read_text()
        return "Everything is ready" in self._log.read_text() and all(map(accepts, self._ports))


def collector_variables(folder):
    return {
        "CI_GPU_COLLECTOR_TOKEN": TOKEN,
        "CI_GPU_COLLECTOR_QUEUE": str(folder / "queue"),
        "CLICKHOUSE_PASSWORD": "unused",
    }


class OtelCollector(Server):
    """The Collector with the shipped configuration, but with TLS, and with files in place of ClickHouse."""

    def __init__(self, folder):
        self._folder = folder
        self.certificate, key = make_certificates(folder, openssl=need_program("openssl"))
        config = yaml.safe_load(COLLECTOR_CONFIG.read_text())
        ports = free_ports(2)
        self.urls = {}
        for protocol, port in zip(("grpc", "http/protobuf"), ports, strict=True):
            self.urls[protocol] = f"https://127.0.0.1:{port}"
            listener = config["receivers"]["otlp"]["protocols"][protocol.removesuffix("/protobuf")]
            listener["endpoint"] = f"127.0.0.1:{port}"
            listener["tls"] = {"cert_file": self.certificate, "key_file": key}
        config["exporters"] = {}
        for signal, pipeline in config["service"]["pipelines"].items():
            file = {"path": str(folder / signal), "format": "proto", "append": True, "flush_interval": "50ms"}
            config["exporters"][f"file/{signal}"] = file
            pipeline["exporters"] = [f"file/{signal}"]
        super().__init__("otelcol", folder, config, ports, collector_variables(folder))

    def variables(self, protocol):
        """What a job needs in order to send to this Collector."""
        return {
            "CI_GPU_ENDPOINT": self.urls[protocol],
            "CI_GPU_PROTOCOL": protocol,
            "CI_GPU_HEADERS": f"authorization=Bearer {TOKEN}",
            "SSL_CERT_FILE": self.certificate,
        }

    def spans(self, name=None):
        messages = map(ExportTraceServiceRequest.FromString, self._messages("traces"))
        return [span for message in messages for span in spans_in(message) if name in (None, span.name)]

    def events(self, name):
        return [event for span in self.spans() for event in span.events if event.name == name]

    def points(self, name=None):
        messages = map(ExportMetricsServiceRequest.FromString, self._messages("metrics"))
        return [point for message in messages for point in points_in(message) if name in (None, point.name)]

    def _messages(self, signal):
        with (self._folder / signal).open("rb") as file:
            while header := file.read(_LENGTH_BYTES):
                length = int.from_bytes(header, "big")
                message = file.read(length)
                if len(message) < length:  # it is still being written
                    return
                yield message


class Jaeger(Server):
    """Jaeger with its storage in memory. Its default configuration would open fixed ports to all hosts."""

    def __init__(self, folder):
        ports = free_ports(3)
        otlp, query, query_grpc = (f"127.0.0.1:{port}" for port in ports)
        self.url = f"http://{otlp}"
        self._api = f"http://{query}/api"
        pipeline = {"receivers": ["otlp"], "exporters": ["jaeger_storage_exporter"]}
        config = {
            "receivers": {"otlp": {"protocols": {"http": {"endpoint": otlp}}}},
            "exporters": {"jaeger_storage_exporter": {"trace_storage": "memory"}},
            "extensions": {
                "jaeger_storage": {"backends": {"memory": {"memory": {"max_traces": 1000}}}},
                "jaeger_query": {
                    "storage": {"traces": "memory"},
                    "http": {"endpoint": query},
                    "grpc": {"endpoint": query_grpc},
                },
            },
            "service": {
                "extensions": ["jaeger_storage", "jaeger_query"],
                "pipelines": {"traces": pipeline},
                "telemetry": {"metrics": {"level": "none"}},
            },
        }
        # Jaeger traces its own queries unless the sampler is off.
        super().__init__("jaeger", folder, config, ports, {"OTEL_TRACES_SAMPLER": "always_off"})

    def search(self, tags):
        """The traces that the search page would list."""
        query = {"service": "ci-gpu", "start": 1, "tags": json.dumps(tags), "limit": 100}
        url = f"{self._api}/traces?{urllib.parse.urlencode(query)}"
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(url, timeout=TIMEOUT_S) as response:
            return json.load(response)["data"]
