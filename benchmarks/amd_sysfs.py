"""The CPU of a sidecar on 8 AMD GPUs in a made-up sysfs, beside one on 8 GPUs of the simulated NVML.

    python -m benchmarks.amd_sysfs

Neither side pays for a real driver's work. Exits 1 above the limit.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from benchmarks.overhead import Contender, cpu_ms_per_tick
from tests.devices.stand_ins.layouts import CARDS
from tests.devices.stand_ins.trees import amd_tree
from tests.support.replay import write_tree

LIMIT = 1.5
SECONDS = 60


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        nvml, amd = (stack.enter_context(contextlib.closing(Contender(Path(folder, name)))) for name in "na")
        write_tree(amd.sysroot, amd_tree([CARDS[0]._replace(number=n, bus=16 + n) for n in range(8)]))
        amd.env |= {"CI_GPU_SOURCE": "amd-sysfs", "CI_GPU_SYSROOT": str(amd.sysroot)}
        costs_ms = cpu_ms_per_tick({"nvml": nvml.launch_sidecar(), "amd": amd.launch_sidecar()}, SECONDS)
        for contender in (nvml, amd):
            assert len(contender.wait_for_samples()[-1].readings) == 8
    ratio = costs_ms["amd"] / costs_ms["nvml"]
    print(f"ms of CPU a tick: amd-sysfs {costs_ms['amd']:.2f}, nvml {costs_ms['nvml']:.2f}")
    print(f"ratio {ratio:.2f} (limit {LIMIT})")
    return int(ratio > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
