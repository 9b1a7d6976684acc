"""What it costs a sidecar, at its start, to rule out every vendor that this machine lacks.

    python -m benchmarks.absent_vendors

A TPU is ruled out by reading the PCI bus, so it also tries a made-up bus the size of a large server's.
Exits 1 above the limit.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

LIMIT_MS = 20
RUNS = 21
PCI_FUNCTIONS = 500
# A new process each time, so that the import counts and nothing is cached. Settings are loaded by then.
ONE_START = """
import os, sys, time
import ci_gpu.settings.given
began = time.perf_counter()
from ci_gpu.devices.vendors import VENDORS
present = [v for v in VENDORS if v.sources_on(sys.argv[1]) and v.is_present(os.environ, sys.argv[1])]
print((time.perf_counter() - began) * 1000)
"""


def measure(label: str, sysroot: str) -> float:
    costs_ms = [
        float(subprocess.check_output([sys.executable, "-c", ONE_START, sysroot])) for _ in range(RUNS)
    ]
    median_ms = statistics.median(costs_ms)
    print(f"{label}: median {median_ms:.1f} ms, highest {max(costs_ms):.1f} ms of {RUNS} starts")
    return median_ms


def main() -> int:
    with tempfile.TemporaryDirectory() as sysroot:
        for number in range(PCI_FUNCTIONS):
            folder = Path(sysroot, f"sys/bus/pci/devices/0000:{number // 8:02x}:00.{number % 8}")
            folder.mkdir(parents=True)
            (folder / "vendor").write_text("0x8086\n")
        medians_ms = measure("this machine", "/"), measure(f"{PCI_FUNCTIONS} PCI functions", sysroot)
    print(f"the limit is {LIMIT_MS} ms")
    return int(max(medians_ms) > LIMIT_MS)


if __name__ == "__main__":
    sys.exit(main())
