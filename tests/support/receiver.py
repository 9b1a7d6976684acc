"""An OTLP receiver on loopback that decodes what it gets, and plays faults. It needs no pytest.

    with Receiver() as receiver:          # or Receiver("grpc"), or with tls=make_certificates(folder)
        receiver.play(503, "reset")       # the next two requests
        receiver.always = "silent"        # every later one; None accepts
        ...                               # send to receiver.url
        receiver.spans("ci.gpu.samples"), receiver.events("ci.gpu.sample"), receiver.requests

A fault is an HTTP status, a `Reply` or "silent". Over HTTP it may also be "trickle", "trickle_body",
"endless", "reset", or bytes to send before a reset. `always` may also be a function from a `Request` to a
fault. `go_down()` refuses connections until `come_up()`.
"""

import contextlib
import gzip
import socket
import ssl
import struct
import subprocess
import threading
import time
import zlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

_REQUESTS = {
    "traces": trace_service_pb2.ExportTraceServiceRequest,
    "metrics": metrics_service_pb2.ExportMetricsServiceRequest,
}
_GRPC_CODES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 413: "RESOURCE_EXHAUSTED", 500: "INTERNAL"}
_GRPC_CODES |= {429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE", 404: "UNIMPLEMENTED"}


class Reply(NamedTuple):
    """Every reply but a plain 200 echoes the request's headers, as a careless receiver might."""

    status: int = 200
    retry_after: object = None
    rejected: int = 0  # a partial rejection of this many spans


class Event(NamedTuple):
    name: str
    time_ns: int
    attributes: dict


class Span(NamedTuple):
    name: str
    trace_id: str
    span_id: str
    parent_span_id: str  # empty for a root
    start_ns: int
    end_ns: int
    attributes: dict
    events: list
    links: list  # (trace_id, span_id)
    resource: dict
    trace_state: str
    is_error: bool = False


class Point(NamedTuple):
    name: str
    unit: str
    kind: str  # "gauge" or "sum"
    time_ns: int
    value: float
    attributes: dict


class Request(NamedTuple):
    path: str
    headers: dict  # names in lower case
    wire_bytes: int  # over gRPC, after decompression
    plain_bytes: int
    spans: list
    points: list
    monotonic_s: float
    accepted: bool = False


class Certificates(NamedTuple):
    certificate: str  # self-signed, for localhost and 127.0.0.1
    key: str


def make_certificates(folder, name="receiver", openssl="openssl"):
    paths = Certificates(str(Path(folder, f"{name}.crt")), str(Path(folder, f"{name}.key")))
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=localhost"
    names = ["-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    files = ["-out", paths.certificate, "-keyout", paths.key]
    subprocess.run([openssl, *options.split(), *names, *files], check=True, capture_output=True)
    return paths


def _values(attributes):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}


def spans_in(message):
    return [
        Span(
            span.name,
            span.trace_id.hex(),
            span.span_id.hex(),
            span.parent_span_id.hex(),
            span.start_time_unix_nano,
            span.end_time_unix_nano,
            _values(span.attributes),
            [Event(event.name, event.time_unix_nano, _values(event.attributes)) for event in span.events],
            [(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
            _values(group.resource.attributes),
            span.trace_state,
            span.status.code == span.status.STATUS_CODE_ERROR,
        )
        for group in message.resource_spans
        for scope in group.scope_spans
        for span in scope.spans
    ]


def points_in(message):
    return [
        Point(
            metric.name,
            metric.unit,
            metric.WhichOneof("data"),
            point.time_unix_nano,
            getattr(point, point.WhichOneof("value")),
            _values(point.attributes),
        )
        for group in message.resource_metrics
        for scope in group.scope_metrics
        for metric in scope.metrics
        for point in getattr(metric, metric.WhichOneof("data")).data_points
    ]


def _response(reply, echo):
    response = trace_service_pb2.ExportTraceServiceResponse()  # that for metrics has the same fields
    if reply.rejected:
        response.partial_success.rejected_spans = reply.rejected
        response.partial_success.error_message = echo
    return response.SerializeToString()


class Receiver:
    def __init__(self, protocol="http/protobuf", tls=None, client_certificate=None, keep=True):
        """With `keep` off, requests are counted and measured but not decoded."""
        self.protocol = protocol
        self.requests = []
        self.always = None
        self.closing = threading.Event()
        self._tls, self._client_certificate, self._keep = tls, client_certificate, keep
        self._script = deque()
        self._stop = None
        # Bound and never listening: it keeps the port, and connections are refused while no server is up.
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._holder.bind(("127.0.0.1", 0))
        self.port = self._holder.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.come_up()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def play(self, *faults):
        self._script.extend(faults)

    def spans(self, name=None):
        """Those that were accepted, in order of arrival. One that was sent twice is here twice."""
        accepted = [span for request in self.requests if request.accepted for span in request.spans]
        return [span for span in accepted if name in (None, span.name)]

    def events(self, name="ci.gpu.sample"):
        return [event for span in self.spans() for event in span.events if event.name == name]

    def points(self, name=None):
        accepted = [point for request in self.requests if request.accepted for point in request.points]
        return [point for point in accepted if name in (None, point.name)]

    def come_up(self):
        self.closing.clear()
        self._stop = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()

    def go_down(self):
        self.closing.set()
        if self._stop:
            self._stop()
            self._stop = None

    def close(self):
        self.go_down()
        self._holder.close()

    def receive(self, path, headers, body, wire_bytes):
        """Keeps the request, and returns the fault to play."""
        signal = "metrics" if "metrics" in path else "traces"
        message = _REQUESTS[signal].FromString(body if self._keep else b"")
        spans, points = (spans_in(message), []) if signal == "traces" else ([], points_in(message))
        request = Request(path, headers, wire_bytes, len(body), spans, points, time.monotonic())
        fault = self._script.popleft() if self._script else self.always
        fault = (fault(request) if callable(fault) else fault) or 200
        fault = Reply(fault) if isinstance(fault, int) else fault
        self.requests.append(request._replace(accepted=isinstance(fault, Reply) and fault.status == 200))
        return fault

    def _serve_http(self):
        server = _Server(("127.0.0.1", self.port), _Handler)
        server.receiver, server.connections = self, set()
        if self._tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*self._tls)
            if self._client_certificate:
                context.verify_mode = ssl.CERT_REQUIRED
                context.load_verify_locations(self._client_certificate)
            server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

        def stop():
            server.shutdown()
            server.server_close()
            for connection in list(server.connections):
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)

        return stop

    def _serve_grpc(self):
        import grpc

        receiver = self

        class AnyMethod(grpc.GenericRpcHandler):
            def service(self, call):
                return grpc.unary_unary_rpc_method_handler(
                    lambda body, context: receiver._answer_grpc(call.method, body, context)
                )

        server = grpc.server(ThreadPoolExecutor(8), [AnyMethod()])
        address = f"127.0.0.1:{self.port}"
        if self._tls:
            pair = (Path(self._tls.key).read_bytes(), Path(self._tls.certificate).read_bytes())
            clients = self._client_certificate and Path(self._client_certificate).read_bytes()
            server.add_secure_port(address, grpc.ssl_server_credentials([pair], clients, bool(clients)))
        else:
            server.add_insecure_port(address)
        server.start()
        return lambda: server.stop(0).wait()

    def _answer_grpc(self, method, body, context):
        import grpc
        from google.rpc import error_details_pb2, status_pb2

        headers = dict(context.invocation_metadata())
        fault = self.receive(method, headers, body, len(body))
        if fault == "silent":
            self.closing.wait()
            return b""
        if fault.status == 200:
            return _response(fault, str(headers))
        if fault.retry_after is not None:
            retry, status = error_details_pb2.RetryInfo(), status_pb2.Status()
            retry.retry_delay.FromMilliseconds(round(fault.retry_after * 1000))
            status.details.add().Pack(retry)
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        return context.abort(grpc.StatusCode[_GRPC_CODES[fault.status]], str(headers))


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def server_bind(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self.socket.bind(self.server_address)

    def handle_error(self, request, client_address):
        """Clients that hang up or distrust the certificate are expected."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def log_message(self, *_):
        pass

    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers["content-length"]))
        decompress = {"gzip": gzip.decompress, "deflate": zlib.decompress}.get(
            headers.get("content-encoding"), bytes
        )
        fault = self.server.receiver.receive(self.path, headers, decompress(body), len(body))
        if isinstance(fault, Reply):
            self._reply(fault, f"{self.path} {headers}")
            return
        self.close_connection = True
        if isinstance(fault, bytes):
            self.wfile.write(fault)
            self._reset()
        else:
            getattr(self, f"_{fault}")()

    def _reply(self, reply, echo):
        body = _response(reply, echo) if reply.status == 200 else echo.encode()
        self.send_response(reply.status, None if reply.status == 200 else echo)
        self.send_header("Content-Type", "application/x-protobuf" if reply.status == 200 else "text/plain")
        self.send_header("Content-Length", str(len(body)))
        if reply.retry_after is not None:
            self.send_header("Retry-After", str(reply.retry_after))
        if 300 <= reply.status < 400:
            self.send_header("Location", f"{self.server.receiver.url}/moved")
        self.end_headers()
        self.wfile.write(body)

    def _silent(self):
        self.server.receiver.closing.wait()

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()

    def _trickle(self):
        self._keep_writing(b"HTTP/1.1 200 OK\r\nX-Slow: ", b".", 0.05)

    def _trickle_body(self):
        self._keep_writing(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n", b".", 0.05)

    def _endless(self):
        self._keep_writing(b"HTTP/1.1 500 Oops\r\nConnection: close\r\n\r\n", b"." * 65536, 0)

    def _keep_writing(self, head, piece, pause_s):
        self.wfile.write(head)
        while not self.server.receiver.closing.wait(pause_s):
            self.wfile.write(piece)
