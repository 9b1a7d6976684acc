"""The fast paths give what the long way would: whatever changes behind one of them still shows."""

import os

import pytest

from ci_gpu.host import tree as tree_module
from ci_gpu.host.cgroup import Cgroups
from ci_gpu.host.membership import Membership
from ci_gpu.host.meter import HostMeter
from ci_gpu.host.open_files import OpenFiles
from ci_gpu.host.tree import ProcessTree
from ci_gpu.model.units import MIB, NS_PER_MS, NS_PER_S
from ci_gpu.system import procfs

PID = os.getpid()
STAT = "{pid} ({name}) {state} 1 7 7 0 -1 0 50 0 0 0 3 1 {reaped} 0 20 0 1 0 99 1000 {pages} 5 0 0 {cpu}\n"
IO = "rchar: {cpu}\nwchar: 0\nsyscr: 0\nsyscw: 0\nread_bytes: {read}\nwrite_bytes: {written}\ncancelled: 0\n"
QUIET = {"name": "python", "state": "S", "reaped": 0, "pages": 100, "read": 0, "written": 0, "sent": 0}


class PollingJob:
    """One made-up process that runs for a millisecond in each tick."""

    def __init__(self, monkeypatch, sysroot):
        self.values = QUIET | {"pid": PID, "cpu": 0}
        self.parses = 0
        self._ticks = 0
        parse_stat = procfs.parse_stat

        def counted_parse(pid, text):
            self.parses += pid == PID
            return parse_stat(pid, text)

        monkeypatch.setattr(OpenFiles, "read_page", lambda _, path: self._text(path))
        monkeypatch.setattr(procfs, "read_page", self._text)
        monkeypatch.setattr(procfs, "read", lambda *_: b"")  # so that there is no cgroup
        monkeypatch.setattr(procfs, "parse_stat", counted_parse)
        monkeypatch.setattr(procfs, "cpu_clock", lambda _: 0)
        monkeypatch.setattr(tree_module, "time", self)
        tree = ProcessTree()
        tree.add(procfs.stat(PID), is_newborn=True)
        self._meter = HostMeter(tree, Membership(tree, None, {}), Cgroups(PID, sysroot), sysroot)

    def clock_gettime_ns(self, _clock):
        return self._ticks * NS_PER_MS

    def _text(self, path):
        texts = {
            "stat": STAT,
            "io": IO,
            "status": f"RssAnon: {self.values['pages'] * 4} kB\n",
            "dev": "head\nhead\n eth0: 0 0 0 0 0 0 0 0 {sent} 0\n",
        }
        return texts.get(os.path.basename(path), "").format(**self.values).encode()

    def tick(self, **changes):
        self._ticks += 1
        self.values |= changes | {"cpu": self._ticks}  # fields that are not used change all the time
        return self._meter.read(self._ticks * NS_PER_S)


@pytest.fixture
def job(monkeypatch, tmp_path):
    job = PollingJob(monkeypatch, str(tmp_path))
    for _ in range(3):
        job.tick()
    return job


def test_a_process_that_only_polls_is_not_parsed_again(job):
    parses = job.parses
    first = job.tick()
    second = job.tick()
    assert job.parses == parses
    assert (first.cpu_cores, first.process, first.disk_read_bytes_per_s) == (0.001, "python", 0)
    assert second == first._replace(time_ns=first.time_ns + NS_PER_S)


@pytest.mark.parametrize(
    ("change", "field", "at_once", "afterwards"),
    [
        ({"read": 4096}, "disk_read_bytes_per_s", 4096, 0),
        ({"written": 512}, "disk_written_bytes_per_s", 512, 0),
        ({"state": "D"}, "disk_wait_percent", 100, 100),
        ({"pages": 10_240}, "memory_bytes", 40 * MIB, 40 * MIB),
        ({"pages": 1000}, "memory_bytes", 4_096_000, 4_096_000),  # the old size is a prefix of this one
        ({"name": "docker"}, "misses_work", True, True),
        ({"name": "pt_data_worker"}, "loaders_busy_percent", 0, 0),
        ({"reaped": 50}, "cpu_cores", 0.501, 0.001),
    ],
)
def test_its_change_shows_in_the_same_tick(job, change, field, at_once, afterwards):
    assert getattr(job.tick(**change), field) == at_once
    assert [getattr(job.tick(), field) for _ in range(3)] == [afterwards] * 3


def test_the_end_of_a_wait_for_the_disk_shows_in_the_same_tick(job):
    job.tick(state="D")
    job.tick()
    assert job.tick(state="S").disk_wait_percent == 0


def test_traffic_shows_while_nothing_else_changes(job):
    samples = [job.tick(sent=300), job.tick()]
    rates = [(each.network_sent_bytes_per_s, each.shared_network_bytes_per_s) for each in samples]
    assert rates in ([(300, None), (0, None)], [(None, 300), (None, 0)])
