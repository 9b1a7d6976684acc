"""A made-up TPU host: its sysfs, and a runtime whose gRPC service listens on a port of the test's own."""

import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.replay import write_tree

SERVICE = "tpu.monitoring.runtime.RuntimeMetricService"
DUTY = "tpu.runtime.tensorcore.dutycycle.percent"
USED, TOTAL = "tpu.runtime.hbm.memory.usage.bytes", "tpu.runtime.hbm.memory.total.bytes"
PORTS = "TPU_RUNTIME_METRICS_PORTS"
V3, V4, V6E, V7X = "0x0027", "0x005e", "0x006f", "0x0076"
SPARSE_IDS = (6, 7, 98, 104)
_FIRST_GROUP = 8  # so that the numbers pass 9, where sorting them as text goes wrong


def add_function(sysroot, address, device_id, group=None, subsystem="0x004f"):
    folder = sysroot / "sys/bus/pci/devices" / address
    facts = {"vendor": "0x1ae0", "device": device_id, "subsystem_device": subsystem, "numa_node": 1}
    write_tree(folder, {name: f"{value}\n" for name, value in facts.items()})
    if group is not None and not (folder / "iommu_group").is_symlink():
        (folder / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{group}")
    return folder


def add_chips(sysroot, count, device_id=V6E):
    """Returns each chip's nodes. Their order is the reverse of the addresses', beside a network card."""
    add_function(sysroot, "0000:00:03.0", "0x0042", group=0)
    write_tree(sysroot, {"dev/vfio/0": "", "dev/vfio/vfio": ""})
    functions, nodes = 2 if device_id == V7X else 1, [[] for _ in range(count)]
    for chip in range(count):
        for function in range(functions):
            group = _FIRST_GROUP + chip * functions + function
            folder = add_function(sysroot, f"0000:00:{0x1F - chip:02x}.{function}", device_id, group)
            node = f"dev/accel{chip}" if device_id in (V3, V4) else f"dev/vfio/{group}"
            if device_id in (V3, V4):
                write_tree(folder, {f"accel/accel{chip}/dev": "120:0\n"})
            if not (sysroot / node).exists():
                write_tree(sysroot, {node: ""})
            nodes[chip].append(sysroot / node)
    return nodes


def _varint(number):
    number &= (1 << 64) - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _nested(field, *parts):
    body = b"".join(parts)
    return _varint(field << 3 | 2) + _varint(len(body)) + body


def _point(device_id, value):
    attribute = _nested(1, _nested(1, b"device-id"), _nested(2, b"\x18" + _varint(device_id)))
    if isinstance(value, float):
        gauge = b"\x09" + struct.pack("<d", value)
    else:
        gauge = b"" if value is None else b"\x10" + _varint(value)
    return _nested(3, attribute, _nested(2, b"\x08" + _varint(1_700_000_000)), _nested(3, gauge))


def encode(name, values):
    """Written byte by byte, so that it shares nothing with the client. The ids come in falling order."""
    points = (_point(*pair) for pair in sorted(values.items(), reverse=True))
    return _nested(1, _nested(1, name.encode()), _nested(2, b"a description"), *points)


class Runtime:
    """The port is reserved from the start, and refuses connections except between `start` and `stop`."""

    def __init__(self):
        self.metrics = {}  # by name: the values by device id, or the bytes of a reply
        self.answering = threading.Event()
        self.answering.set()
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self._server, self._held = None, []

    def set(self, figures):
        """`figures` has the duty cycle, used bytes and total bytes of each device id."""
        duty, used, total = ({key: row[at] for key, row in figures.items()} for at in range(3))
        duty = {key: None if value is None else float(value) for key, value in duty.items()}
        self.metrics = {DUTY: duty, USED: used, TOTAL: total}
        return self

    def start(self, nodes=()):
        import grpc

        self._held += [node.open() for node in nodes]
        if self._server is None:
            method = {"GetRuntimeMetric": grpc.unary_unary_rpc_method_handler(self._answer)}
            handlers = [grpc.method_handlers_generic_handler(SERVICE, method)]
            self._server = grpc.server(ThreadPoolExecutor(3), handlers)
            assert self._server.add_insecure_port(f"127.0.0.1:{self.port}") == self.port
            self._server.start()
        return self

    def _answer(self, request, context):
        import grpc

        self.answering.wait()
        name = request[2:].decode()
        values = self.metrics.get(name)
        if values is None or request != _nested(1, name.encode()):
            context.abort(grpc.StatusCode.NOT_FOUND, "no such metric")
        return values if isinstance(values, bytes) else encode(name, values)

    def stop(self):
        self.answering.set()
        if self._server:
            self._server.stop(0).wait()
        for node in self._held:
            node.close()
        self._server, self._held = None, []

    def close(self):
        self.stop()
        self._reserved.close()
