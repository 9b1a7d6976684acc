"""A client of the metrics service that the TPU runtime starts inside the job's process."""

from collections.abc import Sequence
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ci_gpu.devices.tpu.placement import Gauges, RuntimeMetrics
from ci_gpu.settings import timeouts

_METHOD = "/tpu.monitoring.runtime.RuntimeMetricService/GetRuntimeMetric"
_METRIC_NAMES = (  # in the order of the fields of RuntimeMetrics
    "tpu.runtime.tensorcore.dutycycle.percent",
    "tpu.runtime.hbm.memory.usage.bytes",
    "tpu.runtime.hbm.memory.total.bytes",
)
_OPTIONS = (("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0))

_Field = descriptor_pb2.FieldDescriptorProto
# The fields to read from each message, as (number, name, type). Proto2 is used so that an unset field can be
# distinguished from 0.
_MESSAGES: dict[str, list[tuple[int, str, Any]]] = {
    "Request": [(1, "metric_name", _Field.TYPE_STRING)],
    "Response": [(1, "metric", "Series")],
    "Series": [(3, "points", "Point")],
    "Point": [(1, "attribute", "Attribute"), (3, "gauge", "Gauge")],
    "Attribute": [(2, "value", "Value")],
    "Value": [(3, "device_id", _Field.TYPE_INT64)],
    "Gauge": [(1, "as_double", _Field.TYPE_DOUBLE), (2, "as_int", _Field.TYPE_INT64)],
}


def _message_classes(*names: str) -> list[Any]:
    """Builds the protobuf classes with these names from `_MESSAGES`, so that no generated code is needed."""
    file = descriptor_pb2.FileDescriptorProto(name="tpu.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, kind in fields:
            field = message.field.add(number=number, name=name)
            field.label = _Field.LABEL_REPEATED if name == "points" else _Field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type = _Field.TYPE_MESSAGE
                field.type_name = f".{kind}"
            else:
                field.type = kind
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


_Request, _Response = _message_classes("Request", "Response")
_REQUESTS = [_Request(metric_name=name).SerializeToString() for name in _METRIC_NAMES]


class MetricsClient:
    """Asks the runtimes that listen on these ports of this host for their metrics.

    A runtime starts and stops with the job process that hosts it.
    """

    def __init__(self, ports: Sequence[int]) -> None:
        self.problems: dict[int, str] = {}  # by port: the latest call's error, if the error was unexpected
        self._ports = ports
        self._channels: dict[int, grpc.Channel] = {}

    def ask(self) -> dict[int, RuntimeMetrics]:
        """Returns the metrics of each runtime that answered, by port.

        The calls run in parallel, so their timeouts overlap.
        """
        self.problems = {}
        calls = {port: self._start_calls(port) for port in self._ports}
        answers = {
            port: RuntimeMetrics(*(self._gauges(port, call) for call in calls[port])) for port in calls
        }
        for port, answer in answers.items():
            # Discard a failed channel, which would otherwise back off for up to two minutes before
            # reconnecting.
            if not any(answer):
                self._channels.pop(port).close()
        return {port: answer for port, answer in answers.items() if any(answer)}

    def _start_calls(self, port: int) -> list[Any]:
        if port not in self._channels:
            self._channels[port] = grpc.insecure_channel(f"ipv4:127.0.0.1:{port}", _OPTIONS)
        method: Any = self._channels[port].unary_unary(_METHOD, response_deserializer=_Response.FromString)
        return [method.future(request, timeout=timeouts.TPU_SERVICE_S) for request in _REQUESTS]

    def _gauges(self, port: int, call: Any) -> Gauges:
        """Waits for one call, and returns its value for each device, or {} if the call failed."""
        if call.code() != grpc.StatusCode.OK:
            # Two errors are expected. UNAVAILABLE means that no workload is running. NOT_FOUND means that the
            # runtime is starting or lacks the metric.
            if call.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.NOT_FOUND):
                self.problems[port] = call.code().name
            return {}
        return {
            point.attribute.value.device_id: next((value for _, value in point.gauge.ListFields()), None)
            for point in call.result().metric.points
            if point.attribute.value.HasField("device_id")
        }

    def close(self) -> None:
        """Closes the channels."""
        while self._channels:
            self._channels.popitem()[1].close()
