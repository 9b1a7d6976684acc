import pytest

from ci_gpu.devices.common.lock_budget import LockBudget
from ci_gpu.devices.nvidia import SOURCES, select
from tests.support.sources import (
    make_host,
    read_faults,
    read_processes,
    read_whole,
)


class Opened:
    """A source in the test's own process, on the simulated driver, with a clock that the test moves."""

    def __init__(self, name, host):
        self.now_s = 0.0
        host = host._replace(lock_budget=LockBudget(lambda: self.now_s))
        self.source = SOURCES[name](host, lambda: self.now_s) if name == "nvml" else SOURCES[name](host)

    def discover(self):
        self.found = self.source.discover()
        self.devices, self.narrowed_by = select(self.found, self.source.host)
        return self

    @property
    def uuids(self):
        return [device.uuid for device in self.devices]

    def read(self, after_s=1):
        self.now_s += after_s
        return read_whole(self.source, self.devices)

    def faults(self, after_s=5):
        self.now_s += after_s
        return read_faults(self.source, self.devices)

    def processes(self, after_s=0):
        """Of the first device, as bytes by pid."""
        self.now_s += after_s
        listed = read_processes(self.source, self.devices[0])
        return None if listed is None else {process.pid: process.memory_bytes for process in listed}


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def open_source(nvidia, program, warnings):
    """A keyword in capitals is a variable; any other is a field of Host."""
    opened = []

    def open_source(name="nvml", **options):
        variables = {key: options.pop(key) for key in list(options) if key.isupper()}
        environ = {key: value for key, value in (program.env | variables).items() if value is not None}
        nvidia.load()
        opened.append(Opened(name, make_host(environ, str(program.sysroot), warn=warnings.append, **options)))
        return opened[-1].discover()

    yield open_source
    nvidia.release()
    for each in opened:
        each.source.close()


@pytest.fixture(params=["nvml", "nvidia-smi"])
def open_either(request, open_source):
    return lambda **options: open_source(request.param, interval_s=0.05, **options)
