"""What the sampler publishes for packing."""

from ci_gpu.model.devices import Device, Process
from ci_gpu.model.job import Job
from ci_gpu.model.records import Devices, MemoryReads, Processes, RunStart
from ci_gpu.model.units import GIB
from ci_gpu.packing.feed import HISTORY, ExpectedUsage, encode_history, look_up, read_history, read_readings
from ci_gpu.packing.outside.publisher import Publisher
from ci_gpu.system.clock import Clock


def test_a_list_of_processes_is_published_only_with_the_reading_that_it_belongs_to(tmp_path):
    feed = Publisher(str(tmp_path / "pack"), RunStart(0, "", 1, Job("host")), None, {}, Clock(0), print)
    feed.notice(Devices(0, "nvidia", (Device("GPU-0", 0, "H100", "nvidia", "nvml"),)))

    def holders_after(time_ns, used_gib):
        feed.notice(MemoryReads(time_ns, {"GPU-0": used_gib * GIB}))
        return read_readings(tmp_path / "pack").devices[0].holders

    feed.notice(Processes(5, "GPU-0", (Process(7, 30 * GIB, lineage=("7:1",)),)))
    assert holders_after(4, 30) is None
    assert holders_after(5, 60) == {"7:1": 30 * GIB}
    feed.notice(Processes(6, "GPU-0", (Process(7, 70 * GIB, lineage=("7:1",)),)))
    assert holders_after(6, 60) is None


def test_one_tests_history_is_found_without_parsing_the_others(tmp_path):
    keys = ["a", "ab", 'x\n"a":', "größe", "last"]
    history = {key: ExpectedUsage([number], number) for number, key in enumerate(keys, 1)}
    (tmp_path / HISTORY).write_bytes(encode_history(history))
    assert read_history(tmp_path) == history
    assert {key: look_up(tmp_path, key) for key in keys} == history
    assert look_up(tmp_path, "b") == ExpectedUsage()
    (tmp_path / HISTORY).write_bytes(encode_history(history).replace(b"[2]", b"no JSON"))
    assert look_up(tmp_path, "last") == history["last"]
