"""The rank that failed first is blamed, and not the rank that waited for it, nor their launcher."""

from tests.pytest_plugin.suite import FEWER_PLUGINS
from tests.support.failure_table import Shape, check, rows

STEP = """
    import os
    import torch.distributed as dist
    import work

    def step(rank):
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        dist.barrier()
        work.work(rank)
        dist.barrier()
        dist.destroy_process_group()
"""
SCRIPT = f"""{STEP}
    step(int(os.environ["RANK"]))
"""
TESTS = f"""{STEP}
    def test_it():
        step(int(os.environ["RANK"]))
"""
SPAWN = f"""{STEP}
    if __name__ == "__main__":
        import torch.multiprocessing
        torch.multiprocessing.spawn(step, nprocs=2)
"""
TORCHRUN = (
    "torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
)
SHAPES = {
    "torchrun": Shape(f"{TORCHRUN} train.py", "out_of_memory", {"train.py": SCRIPT}, ranks=[1]),
    "torchrun with pytest": Shape(
        f"{TORCHRUN} -m pytest -pno:cacheprovider {' '.join(FEWER_PLUGINS)}",
        "out_of_memory",
        {"test_it.py": TESTS},
        flags=("--tests",),
        tests=("test_it",),
        ranks=[1],
    ),
    "mp.spawn": Shape("python train.py", "segfault", {"train.py": SPAWN}, ranks=[1]),
}


def pytest_generate_tests(metafunc):
    metafunc.parametrize(("shape", "failure", "fate"), rows(SHAPES, metafunc.config.getoption("long")))


def test_the_verdict(program, stand_in, shape, failure, fate):
    stand_in.add_gpu()
    program.env["GLOO_SOCKET_IFNAME"] = "lo"
    check(program, shape, failure, fate)
