from ci_gpu.devices.source import Source
from ci_gpu.model.devices import Process
from ci_gpu.model.units import GIB
from ci_gpu.sampler.probe.processes import ProcessTracker
from tests.support.recordings import gpu
from tests.support.sources import make_host


class Tool(Source):
    """It lists processes in a run of its own, so a list may be of a later moment than the reading."""

    discover = read = None

    def read_processes(self, device, used_bytes):
        return [Process(1, self.held_gib.pop(0) * GIB)]


class Anybody:
    def describe(self, process):
        return process


def test_a_tools_list_is_read_until_it_has_come_twice():
    tool, sent = Tool(make_host({})), []
    tool.held_gib = [30, 1, 1]
    tracker = ProcessTracker(tool, Anybody(), sent.append)
    for tick in range(9):
        tracker.update(gpu(), GIB, tick)
    assert [record.processes[0].memory_bytes for record in sent] == [30 * GIB, GIB]
    assert tool.held_gib == []
