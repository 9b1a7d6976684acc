"""Real ranks that hang under torchrun and mp.spawn, on gloo, and their healthy twins."""

import shutil
import socket

import pytest

from tests.sidecar.hangs.jobs import run_healthy, run_until_ended, write_files
from tests.support.waiting import TIMEOUT_S

AFTER_S = 3
PYTEST = ("pytest", "-q", "--disable-plugin-autoload", "-p", "no:cacheprovider")
TRAIN = """
    import datetime, os, queue, subprocess, sys, time, rig
    import torch, torch.distributed as dist
    def load_batch():
        return queue.Queue().get()
    def compile_kernel():
        subprocess.run(["ptxas", "-c", "until [ -e done ]; do :; done"], check=True)
    def train(model):
        is_done = torch.zeros(1)
        while not is_done:
            model(torch.ones(8, 8, device="cuda")).sum().backward()
            is_done += rig.is_done()
            dist.all_reduce(is_done)
    def main(rank, trouble, **rendezvous):
        dist.init_process_group("gloo", rank=rank, world_size=2, **rendezvous)
        group = dist.new_group(timeout=datetime.timedelta(seconds=1)) if trouble == "timeout" else None
        model = torch.nn.Linear(8, 8, device="cuda")
        rig.begin()
        if rank == 1 and trouble != "none":
            compile_kernel() if trouble == "compile" else load_batch()
        dist.all_reduce(torch.ones(1), group=group)
        train(model)
        dist.destroy_process_group()
    def spawned(rank, trouble):
        main(rank, trouble, init_method=f"file://{os.getcwd()}/store")
    if __name__ == "__main__" and "RANK" in os.environ:
        main(int(os.environ["RANK"]), sys.argv[1])
    elif __name__ == "__main__":
        torch.multiprocessing.spawn(spawned, (sys.argv[1],), nprocs=2)
"""


@pytest.fixture
def gpu(program, stand_in):
    program.env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    write_files(program, train=TRAIN)
    return stand_in.add_gpu()


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = ("--master-addr", "127.0.0.1", "--master-port", port)
    return ("python", "-m", "torch.distributed.run", "--nproc-per-node", "2", *where)


@pytest.mark.parametrize("launcher", [torchrun, lambda: ["python"]], ids=["torchrun", "mp.spawn"])
def test_a_rank_that_never_gets_to_a_collective(program, gpu, launcher):
    gpu.set(utilization=100, power_mw=500_000)
    report, _ = run_until_ended(
        program, "--python-hook", "--", *launcher(), "train.py", "load", after_s=AFTER_S
    )
    verdict = report["verdict"]
    assert (verdict["cause"], verdict["kind"], verdict["ranks"]) == ("stall", "collective", [1])
    assert verdict["message"].endswith(
        "Rank 0 waits in all_reduce (train.py:20), and rank 1 never got there: it is in "
        "load_batch (train.py:4). ci-gpu ended the job."
    )
    assert not program.processes()


def test_a_steady_training_at_a_flat_low_power_under_torchrun(program, gpu):
    gpu.set(utilization=100, power_mw=90_000)
    run_healthy(program, "--python-hook", "--", *torchrun(), "train.py", "none", after_s=AFTER_S)


def test_a_rank_that_waits_for_anothers_slow_compile_under_mp_spawn(program, gpu):
    shutil.copy("/bin/sh", program.bin / "ptxas")
    command = ("python", "train.py", "compile")
    run_healthy(program, "--python-hook", "--", *command, after_s=AFTER_S, is_looked_at=False)


def test_a_collective_that_times_out(program, gpu):
    job = program.start("run", "--python-hook", "--", "python", "train.py", "timeout")
    job.communicate(timeout=3 * TIMEOUT_S)
    verdict = program.report()["verdict"]
    assert (verdict["cause"], verdict["kind"], verdict["ranks"]) == ("stall", "collective_timeout", [1])
    assert verdict["message"].startswith(
        "Rank 0 gave up on a collective that timed out after 1.0s. Rank 1 did not"
    )


def test_a_rank_that_fails_its_test_and_then_waits_in_its_teardown(program, gpu):
    suite = """
        import pytest, torch, torch.distributed as dist
        @pytest.fixture
        def rank():
            dist.init_process_group("gloo")
            cleanup = dist.new_group()
            yield dist.get_rank()
            dist.barrier(cleanup)
        def test_sum(rank):
            total = torch.ones(1 << 28, device="cuda")
            assert rank != 1
            dist.all_reduce(torch.ones(1))
    """
    write_files(program, test_ranks=suite)
    report, _ = run_until_ended(program, "--tests", "--", *torchrun(), "-m", *PYTEST, after_s=AFTER_S)
    verdict = report["verdict"]
    assert (verdict["kind"], verdict["ranks"], verdict["tests"]) == (
        "collective",
        [1],
        ["test_ranks.py::test_sum"],
    )
    assert verdict["message"].endswith(
        "Rank 0 waits in all_reduce (test_ranks.py:11), and rank 1 never got there: it is in barrier "
        "(test_ranks.py:7). Rank 1 had already failed before the hang. ci-gpu ended the job."
    )
