"""Checks ci-gpu on this host's first NVIDIA GPU, which should be idle, and prints Markdown tables.

It needs no CUDA toolkit. It also measures what packing can gain for busy tests. If a result is `unclear`,
raise --pairs. To include the PyTorch scenarios, run `scripts/test --torch` once and set
CI_GPU_PYTHON=.venv-torch/bin/python.

Exits 0 if nothing failed, 1 if something did, and 3 if there is no GPU.
"""

import argparse
import importlib.util
import os
import subprocess
import sys

from benchmarks.hardware.checks import CHECKS, Effort, Row
from benchmarks.hardware.driver_calls import call_costs
from benchmarks.hardware.rig import ROOT, Rig, RigError
from ci_gpu.version import __version__

NO_GPU = 3


def _why_no_gpu() -> str | None:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    except OSError:
        return "nvidia-smi was not found"
    return None if "(UUID: " in listing else listing.strip().partition("\n")[0] or "nvidia-smi lists none"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/check-hardware", description=__doc__)
    parser.add_argument("--ci-gpu", default=str(ROOT / "scripts" / "ci-gpu"), help="the command to check")
    parser.add_argument("--round", type=float, default=Effort().round_s, help="seconds in each timed run")
    parser.add_argument("--pairs", type=int, default=Effort().pairs, help="of runs with and without ci-gpu")
    args = parser.parse_args()
    if not 0 < args.round <= 600 or args.pairs < 2:
        parser.error("--round must be above 0 and at most 600, and --pairs at least 2")
    return args


def main() -> int:
    args = _parse_arguments()
    if why := _why_no_gpu():
        print(f"check-hardware: no NVIDIA GPU: {why}", file=sys.stderr)
        return NO_GPU
    try:
        rig = Rig([args.ci_gpu], os.environ)
    except (RigError, OSError) as warning:
        print(f"check-hardware: {warning}", file=sys.stderr)
        return 1
    driver = rig.device.inventory.get("driver_version", "unknown")
    print(f"ci-gpu {__version__} on {rig.device.name}, driver {driver}, through {rig.device.source}\n")
    print("| Check | Result | Evidence |\n|---|---|---|", flush=True)
    failed = False
    for check in CHECKS:
        try:
            rows = list(check(rig, Effort(args.round, args.pairs)))
        except (RigError, OSError) as warning:
            rows = [Row(check.__name__.replace("_", " "), "FAIL", f"could not be run: {warning}")]
        for row in rows:
            print("|", " | ".join(row), "|", flush=True)
            failed |= row.verdict == "FAIL"
    scenarios = _run_scenarios(rig)
    print("|", " | ".join(scenarios), "|", flush=True)
    return int(failed or scenarios.verdict == "FAIL") | _print_call_costs(rig)


def _run_scenarios(rig: Rig) -> Row:
    name = "PyTorch scenarios"
    if not all(map(importlib.util.find_spec, ("torch", "xdist", "pytest_rerunfailures"))):
        return Row(name, "n/a", "this Python lacks PyTorch or the test tools; see --help")
    options = ["-q", "--tb=no", "-rf", "-p", "no:cacheprovider", "--torch", "--real-gpu", "tests/pytorch"]
    environ = {**os.environ, "CUDA_VISIBLE_DEVICES": rig.device.uuid}
    command = [sys.executable, "-m", "pytest", *options]
    done = subprocess.run(command, cwd=ROOT, env=environ, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    evidence = [*(line.partition(" - ")[0] for line in lines if line.startswith("FAILED")), *lines[-1:]]
    return Row(name, "FAIL" if done.returncode else "pass", "; ".join(evidence))


def _print_call_costs(rig: Rig) -> int:
    print("\n| Driver call, beside a process with a context | Median | Longest |\n|---|---|---|", flush=True)
    try:
        with rig.workload():
            for row in call_costs(rig.device.uuid):
                print("|", " | ".join(row), "|", flush=True)
    except (RigError, OSError) as warning:
        print(f"check-hardware: {warning}", file=sys.stderr)
        return 1
    return 0


sys.exit(main())
