"""rotel, a real OTLP collector, on loopback. It prints all that it receives."""

import importlib.util
import socket
import subprocess
import sysconfig
from pathlib import Path

from tests.support.program import need_program
from tests.support.waiting import wait_for


def _program():
    package = importlib.util.find_spec("rotel")  # its wheel keeps the program inside the package
    return need_program(str(Path(package.origin).with_name("rotel-agent")) if package else "rotel-agent")


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Collector:
    def __init__(self, folder):
        grpc_port, http_port = free_ports(2)
        self.urls = {
            "grpc": f"http://127.0.0.1:{grpc_port}",
            "http/protobuf": f"http://127.0.0.1:{http_port}",
        }
        self._log = Path(folder, "rotel.log")
        command = [
            *(_program(), "start", "--exporter", "blackhole"),
            *(
                "--otlp-grpc-endpoint",
                f"127.0.0.1:{grpc_port}",
                "--otlp-http-endpoint",
                f"127.0.0.1:{http_port}",
            ),
            *("--debug-log", "traces", "--debug-log", "metrics", "--debug-log-verbosity", "detailed"),
            *("--pid-file", Path(folder, "rotel.pid")),
        ]
        env = {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}  # it links to this Python's library
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(command, env=env, stdout=log, stderr=subprocess.STDOUT)
        try:
            wait_for(lambda: self._is_listening(grpc_port, http_port), "rotel to listen")
        except AssertionError:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _is_listening(self, *ports):
        assert self._process.poll() is None, self.output()
        return all(map(accepts, ports))

    def output(self):
        return self._log.read_text(errors="replace")
