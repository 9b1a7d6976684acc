"""Times the pytest plugin, `mark` and `test`, beside a live sampler. Exits 1 if one goes over its budget.

    python -m benchmarks.plugin [--tests N] [--rounds N]
    .venv-torch/bin/python -m benchmarks.plugin --torch

Runs of empty tests with and without the plugin take turns, and the fastest of each kind counts.
With --torch each test allocates on one GPU of 8, on the real allocator. There the plugin is turned on and
off within one pytest, since importing PyTorch varies by more than the plugin takes.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.overhead import Contender, children_cpu_s
from ci_gpu.pytest_plugin.inject import plugin_environment
from tests.support.nvidia import Nvidia
from tests.support.nvidia_driver.build import build_runtime
from tests.support.receiver import Receiver

TEST_BUDGET_MS = 0.2
MARK_BUDGET_MS = 150
WRAPPER_BUDGET_MS = 80
SIDECAR_SHARE = 0.12
MARKS = 20
ALTERNATE = """
import pathlib, statistics, time

def pytest_runtestloop(session):
    plugins, items, costs_ms = session.config.pluginmanager, [*session.items, None], []
    marker = plugins.get_plugin("ci-gpu-marker")
    for start in range(0, len(items) - 50, 50):
        began_s = time.process_time()
        for place in range(start, start + 50):
            session.config.hook.pytest_runtest_protocol(item=items[place], nextitem=items[place + 1])
        costs_ms.append((time.process_time() - began_s) * 1000 / 50)
        plugins.unregister(marker) if plugins.is_registered(marker) else plugins.register(marker)
    added_ms = statistics.median(on - off for on, off in zip(costs_ms[::2], costs_ms[1::2]))
    pathlib.Path("added_ms").write_text(str(added_ms))
    return True
"""


def timed(folder: str, environ: dict[str, str], module: str, *args: str) -> tuple[float, bytes]:
    """The milliseconds that it took, and its output."""
    began_s = time.monotonic()
    output = subprocess.check_output([sys.executable, "-m", module, *args], cwd=folder, env=environ)
    return (time.monotonic() - began_s) * 1000, output


def sidecar_share(folder: str) -> float:
    """The CPU of the sidecar and its probe while pytest runs, against pytest's own. 8 GPUs, export on."""
    contender = Contender(Path(folder, "beside"))
    with Receiver(keep=False) as receiver, contextlib.closing(contender.launch_sidecar(receiver)):
        time.sleep(5)  # past its imports
        environ = {"PATH": os.environ["PATH"]} | plugin_environment(str(contender.recording), {})
        before_s = contender.cpu_s()
        pytest_before_s = children_cpu_s()
        timed(folder, environ, "pytest", "-q")
        time.sleep(0.2)
        return (contender.cpu_s() - before_s) / (children_cpu_s() - pytest_before_s)


def added_cpu_ms(folder: str, environ: dict[str, str]) -> float:
    timed(folder, environ, "pytest", "-q")
    return float(Path(folder, "added_ms").read_text())


def with_torch(tests: int, rounds: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(
            f"import pytest, torch\n@pytest.mark.parametrize('n', range({tests}))\n"
            "def test_it(n): torch.empty(1 << 24, device='cuda')\n"
        )
        Path(folder, "conftest.py").write_text(ALTERNATE)
        nvidia = Nvidia(Path(folder, "nvidia"))
        nvidia.add_gpus(8)
        plain = nvidia.install({"PATH": os.environ["PATH"], "CI_GPU_DIR": f"{folder}/gpu"})
        timed(folder, plain, "ci_gpu", "start", "--strict", "--pid", str(os.getpid()))
        plain["LD_PRELOAD"] = str(build_runtime(nvidia.folder))
        injected = plain | plugin_environment(plain["CI_GPU_DIR"], plain)
        kinds = {"plugin": injected, "--no-torch-peak": injected | {"CI_GPU_TORCH_PEAK": "0"}}
        added_ms = {
            name: min(added_cpu_ms(folder, env) for _ in range(rounds)) for name, env in kinds.items()
        }
        timed(folder, plain, "ci_gpu", "stop", "--quiet")
    for name, each_ms in added_ms.items():
        print(f"{name}: {each_ms:.3f} ms a test (budget {TEST_BUDGET_MS})")
    return int(max(added_ms.values()) >= TEST_BUDGET_MS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tests", type=int, default=12_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--torch", action="store_true")
    args = parser.parse_args()
    if args.torch:
        return with_torch(args.tests, args.rounds)
    with tempfile.TemporaryDirectory() as folder:
        source = f"import pytest\n@pytest.mark.parametrize('n', range({args.tests}))\ndef test_it(n): pass\n"
        Path(folder, "test_it.py").write_text(source)
        plain = {"PATH": os.environ["PATH"], "CI_GPU_DIR": f"{folder}/gpu", "CI_GPU_SOURCE": "simulated"}
        timed(folder, plain, "ci_gpu", "start", "--strict", "--pid", str(os.getpid()))
        injected = plain | plugin_environment(plain["CI_GPU_DIR"], plain)
        rounds = [
            [timed(folder, env, "pytest", "-q")[0] for env in (plain, injected)] for _ in range(args.rounds)
        ]
        marks_ms = [timed(folder, plain, "ci_gpu", "mark", "--strict", "a")[0] for _ in range(MARKS)]
        wrappers_ms = [timed(folder, plain, "ci_gpu", "test", "true")[0] for _ in range(MARKS)]
        timed(folder, plain, "ci_gpu", "stop", "--quiet")
        recorded = len(json.loads(timed(folder, plain, "ci_gpu", "report", "--format", "json")[1])["tests"])
        share = sidecar_share(folder)
    if recorded != (expected := args.tests * args.rounds + MARKS):
        sys.exit(f"{recorded} of {expected} tests were recorded")
    without_ms, with_ms = (min(times_ms) / args.tests for times_ms in zip(*rounds, strict=True))
    added_ms = with_ms - without_ms
    mark_ms = statistics.median(marks_ms)
    print(f"plugin: {added_ms:.3f} ms a test, on top of pytest's {without_ms:.3f} (budget {TEST_BUDGET_MS})")
    print(f"mark:   {mark_ms:.0f} ms, the median of {MARKS} (budget {MARK_BUDGET_MS})")
    wrapper_ms = statistics.median(wrappers_ms)
    print(f"test:   {wrapper_ms:.0f} ms, the median of {MARKS} (budget {WRAPPER_BUDGET_MS})")
    print(f"sidecar: {share:.3f} of pytest's own CPU (budget {SIDECAR_SHARE})")
    is_quick = added_ms < TEST_BUDGET_MS and mark_ms < MARK_BUDGET_MS and wrapper_ms < WRAPPER_BUDGET_MS
    return 0 if share <= SIDECAR_SHARE and is_quick else 1


if __name__ == "__main__":
    sys.exit(main())
