"""The spikes of a test's ranks and servers, on the real allocator, with a driver that is hardly ever read."""

import pytest

from ci_gpu.model.records import Failure, PythonProcess
from tests.pytorch.scenarios import Scenario
from tests.pytorch.test_scenarios import run, short

# The children are forked, since importing PyTorch takes seconds. So no test starts CUDA in pytest's process.
SOURCE = """
import multiprocessing, signal, socket
import torch.distributed, torch.multiprocessing

def spike(size):
    take(size)
    torch.cuda.empty_cache()

def start(target, *args):
    process = multiprocessing.get_context("fork").Process(target=target, args=args, daemon=True)
    process.start()
    return process

def rank(index, path):
    torch.distributed.init_process_group("gloo", f"file://{path}", rank=1 - index, world_size=2)
    take(3)
    torch.distributed.barrier()
    torch.cuda.reset_peak_memory_stats()
    torch.distributed.barrier()

def test_ranks(tmp_path):
    torch.multiprocessing.start_processes(rank, (tmp_path / "store",), nprocs=2, start_method="fork")

def test_subprocess():
    subprocess.run([sys.executable, "-c", "from tests.pytorch.job import take; take(5)"], check=True)

def answer(connection):
    take(7)
    connection.sendall(b".")
    signal.pause()

def test_killed_server():
    near, far = socket.socketpair()
    with near, far:
        process = start(answer, far)
        near.recv(1)
        process.kill()
        process.join()

def serve(connection):
    while True:
        spike(connection.recv())
        connection.send(torch.cuda.max_memory_allocated())

@pytest.fixture(scope="module")
def shared():
    near, far = multiprocessing.Pipe()
    process = start(serve, far)
    yield near
    process.terminate()
    process.join()

@pytest.mark.parametrize("size", [9, 2])
def test_shared_server(shared, size):
    shared.send(size)
    assert shared.recv() == 9 * UNIT_BYTES  # its own peak has not been reset

def test_out_of_memory():
    with pytest.raises(torch.multiprocessing.ProcessRaisedException):
        torch.multiprocessing.start_processes(lambda _: [take(6), take(90)], start_method="fork")
"""
NEEDS = {
    "test_ranks": 6,
    "test_subprocess": 5,
    "test_killed_server": 7,
    "test_shared_server[9]": 9,
    "test_shared_server[2]": 2,
}


def test_short_spikes_count_and_ranks_are_known(program, bench):
    run(
        program, bench, Scenario("", SOURCE, variables={"CI_GPU_INTERVAL": "60", "CI_GPU_PEAK_INTERVAL": "0"})
    )
    tests = {short(test["id"]): test for test in program.report()["tests"]}
    for name, size in NEEDS.items():
        excess_bytes = tests[name]["memory_need_bytes"] - size * bench.unit_bytes
        assert 0 <= excess_bytes <= 2.1 * bench.context_bytes, name
        assert tests[name]["memory_need_basis"] == "sampled"
    assert tests["test_subprocess"]["memory_own_bytes"] == pytest.approx(5 * bench.unit_bytes, rel=0.01)

    ranks = [record for record in program.records(PythonProcess) if short(record.test) == "test_ranks"]
    spawned = {record.process: record.rank for record in ranks if record.world_size is None}
    joined = {record.process: record.rank for record in ranks if record.world_size == 2}
    assert sorted((spawned[process], rank) for process, rank in joined.items()) == [(0, 1), (1, 0)]

    (failure,) = program.records(Failure)
    assert (failure.failure, failure.seen_in, failure.rank) == ("out_of_memory", "exit", 0)
    assert failure.counters.end_reserved_bytes == pytest.approx(6 * bench.unit_bytes, rel=0.01)
