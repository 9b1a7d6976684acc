"""scripts/check-hardware on the simulated driver, which runs no kernel and says nothing about speed."""

import subprocess
import sys

import pytest

from benchmarks.hardware import checks
from benchmarks.hardware.rig import Rig
from tests.support.program import ROOT, need_program


def check_hardware(program, *args):
    command = [ROOT / "scripts" / "check-hardware", "--ci-gpu", need_program("ci-gpu"), *args]
    return subprocess.run(command, env=program.env, cwd=program.cwd, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_exits_3(program, nvidia):
    done = check_hardware(program)
    assert (done.returncode, done.stdout) == (3, "")
    assert "no NVIDIA GPU: No devices were found" in done.stderr


def test_every_check_runs_and_is_a_row_of_the_table(program, nvidia):
    nvidia.add_gpu(utilization=50)
    nvidia.unsupport("nvmlDeviceGetPowerUsage")
    nvidia.delay("cuCtxSynchronize", 0.01)
    nvidia.delay("nvmlDeviceGetGraphicsRunningProcesses", 0.0045)
    done = check_hardware(program, "--round", "0.05", "--pairs", "2")
    tables = done.stdout.split("\n\n")[1:]
    rows, costs = ([line.strip("| ").split(" | ") for line in table.splitlines()[2:]] for table in tables)
    medians = {kind: median for kind, median, *_ in costs}
    assert [kind for kind, median in medians.items() if "error" in median] == ["power"]
    assert float(medians["graphics processes"].split()[0]) >= 4.5
    assert nvidia.calls("cuMemFree") > 10
    verdicts = [verdict for _, verdict, _ in rows]
    assert verdicts[:9] == ["pass"] * 7 + ["n/a", "pass"], done
    assert len(rows) == 18  # the next eight depend on timing, and the last needs PyTorch
    assert "could not be run" not in done.stdout
    assert done.returncode == ("FAIL" in verdicts)
    assert nvidia.calls("cuLaunchKernel") > 0


def test_a_monitor_that_takes_device_memory_fails(program, nvidia):
    nvidia.add_gpu()
    greedy = (
        "import sys, os; from benchmarks.hardware.cuda import Cuda; Cuda();"
        "os.execv(sys.executable, [sys.executable, '-m', 'ci_gpu', *sys.argv[1:]])"
    )
    rig = Rig([sys.executable, "-c", greedy], program.env | {"PYTHONPATH": str(ROOT)})
    assert [row.verdict for row in checks.takes_nothing(rig, checks.Effort())] == ["FAIL", "FAIL"]


def test_a_tool_that_lists_no_process_proves_nothing_about_contexts(program, nvidia):
    nvidia.add_gpu()
    nvidia.unsupport("nvmlDeviceGetComputeRunningProcesses")
    rig = Rig([sys.executable, "-m", "ci_gpu"], program.env)
    assert [row.verdict for row in checks.takes_nothing(rig, checks.Effort())] == ["unclear", "pass"]


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        (61, [58, 60], "pass"),
        (63, [58, 60], "FAIL"),
        (None, [60], "FAIL"),
        (0, [], "FAIL"),
        (None, [], "n/a"),
    ],
)
def test_agreement(ours, theirs, verdict):
    assert checks.agreement(ours, theirs, tolerance=2) == verdict


@pytest.mark.parametrize(
    ("percents", "verdict"), [([0.1, 0.0, 0.2], "pass"), ([0.9, 1.0, 1.1], "FAIL"), ([-2, 0, 2], "unclear")]
)
def test_noise_is_never_a_pass(percents, verdict):
    assert checks.slowdown("any", percents).verdict == verdict
