"""Times packed suites on PyTorch's real allocator, over the simulated driver. Exits 1 if one misses its goal.

    .venv-torch/bin/python -m benchmarks.packing [mixed] [four-gpus] [tiny] [--rounds N]

Each suite first runs in a row, which makes its baseline. A time is from the first test's start to the last
one's end, as the tests themselves note it.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tests.support.nvidia import MIB, Nvidia
from tests.support.nvidia_driver.build import build_runtime
from tests.support.program import Program

MIXED_GOAL_S = 21
FOUR_GPUS_GOAL_S = 21
TINY_GOAL_SHARE = 0.05
MIXED = [(60, 3)] * 3 + [(22, 2)] * 9 + [(2, 1)] * 48  # GiB and seconds
SUITE = """
import json, os, time, pytest, torch
times_s = []

@pytest.fixture(scope="session", autouse=True)
def noted():
    yield
    with open("times", "a") as file:
        print(json.dumps([times_s[0], time.monotonic()]), file=file)

@pytest.mark.parametrize("size_gib, seconds", %r)
def test_it(size_gib, seconds):
    times_s.append(time.monotonic())
    try:
        tensor = torch.empty(int(size_gib * 2**30), dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        open("refused", "a").write(".")
        raise
    time.sleep(seconds)
"""


class Result(NamedTuple):
    duration_s: float
    refused: int
    has_passed: bool


class Suite:
    def __init__(self, program: Program, tests: list[tuple[float, float]]) -> None:
        self._program = program
        self._runs = count()
        (program.cwd / "test_it.py").write_text(SUITE % tests)
        self.in_a_row = self.run("--tests", workers=0)
        program.run("baseline", "add", "--strict", "baseline.json", program.env["CI_GPU_DIR"])

    def run(self, flag: str, workers: int) -> Result:
        program = self._program
        program.env["CI_GPU_DIR"] = str(program.folder / f"run-{next(self._runs)}")
        for name in ("times", "refused"):
            (program.cwd / name).write_text("")
        pytest = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"-n{workers}")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        status = program.start("run", flag, "--baseline=baseline.json", "--", *pytest, **quiet).wait()
        starts_s, ends_s = zip(
            *map(json.loads, (program.cwd / "times").read_text().splitlines()), strict=True
        )
        return Result(max(ends_s) - min(starts_s), len((program.cwd / "refused").read_text()), status == 0)


@contextmanager
def suite_on(gpu_count: int, tests: list[tuple[float, float]]) -> Iterator[Suite]:
    with tempfile.TemporaryDirectory() as folder, closing(Program(folder)) as program:
        nvidia = Nvidia(Path(folder, "nvidia"))
        nvidia.install(program.env)
        nvidia.set(context_bytes=520 * MIB)
        nvidia.add_gpus(gpu_count)
        program.env |= {"LD_PRELOAD": str(build_runtime(nvidia.folder)), "CI_GPU_INTERVAL": "1"}
        yield Suite(program, random.Random(1).sample(tests, len(tests)))


def sleeping(name: str, gpu_count: int, copies: int, workers: int, goal_s: float, rounds: int) -> bool:
    with suite_on(gpu_count, MIXED * copies) as suite:
        plain = suite.run("--tests", workers)
        packed = [suite.run("--pack", workers) for _ in range(rounds)]
    print(
        f"{name}: {suite.in_a_row.duration_s:.1f} s in a row; -n {workers} alone refused {plain.refused}; "
        f"packed {', '.join(f'{each.duration_s:.1f}' for each in packed)} s (goal {goal_s}), "
        f"refused {sum(each.refused for each in packed)}"
    )
    return all(each.duration_s <= goal_s and each.has_passed and not each.refused for each in packed)


def tiny(rounds: int) -> bool:
    """Runs with and without packing take turns. Both have the plugin."""
    with suite_on(1, [(1 / 1024, 0)] * 5000) as suite:
        pairs = [[suite.run(flag, 2) for flag in ("--tests", "--pack")] for _ in range(3 * rounds)]
    plain_s, packed_s = (statistics.median(r.duration_s for r in each) for each in zip(*pairs, strict=True))
    share = packed_s / plain_s - 1
    print(f"tiny: {plain_s:.2f} s, packed {packed_s:.2f} s: {share:+.1%} (goal {TINY_GOAL_SHARE:.0%})")
    return share < TINY_GOAL_SHARE and all(result.has_passed for pair in pairs for result in pair)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", default=["mixed", "four-gpus", "tiny"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    suites = {
        "mixed": lambda: sleeping("mixed", 1, 1, 6, MIXED_GOAL_S, args.rounds),
        "four-gpus": lambda: sleeping("four-gpus", 4, 3, 16, FOUR_GPUS_GOAL_S, args.rounds),
        "tiny": lambda: tiny(args.rounds),
    }
    missed = [name for name in args.suites if not suites[name]()]
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
