"""Takes the docs' screenshot, of a made-up job.

python -m tests.report.formats.html.showcase docs/report.png
"""

import random
import sys
import tempfile
from pathlib import Path

from ci_gpu.model.job import Job
from ci_gpu.model.records import Counters, Failure
from ci_gpu.model.units import GIB, MIB
from tests.report.formats.html.browser import chromium, write_page
from tests.support.recordings import Recording, holder, on

DEVICES, SECONDS, BUILD_S = 8, 300, 100
VICTIM, VICTIMS_DEVICE = "tests/test_models.py::test_long_context[128k]", 5
_NAMES = ("rms_norm", "rotary", "paged_attention", "fp8_matmul", "generate", "moe_routing", "kv_cache")


def _plan(chance):
    """A worker on each GPU. Each test has its name, device, start, end, GiB and utilization."""
    for device in range(DEVICES):
        start_s = BUILD_S + 2
        while start_s < SECONDS - 8:
            name = f"tests/test_kernels.py::test_{chance.choice(_NAMES)}[{device}-{start_s}]"
            end_s, size_gib = min(start_s + chance.randint(9, 34), SECONDS - 2), chance.uniform(3, 44)
            if device == VICTIMS_DEVICE and start_s <= 200 < end_s:
                name, end_s, size_gib = VICTIM, start_s + 30, 66
            yield name, device, start_s, end_s, size_gib, chance.randint(45, 92)
            start_s = end_s


def showcase():
    chance = random.Random(1)
    run = Recording(DEVICES, job=Job("gpu-node-7", name="Kernels and models (a made-up job)"), simulated=True)
    tests = list(_plan(chance))
    for second in range(SECONDS):
        used, loads = dict.fromkeys(range(DEVICES), 0), dict.fromkeys(range(DEVICES), 0)
        for _, device, start_s, end_s, size_gib, load in tests:
            if start_s <= second < end_s:
                used[device] = 0.5 + size_gib * min(1, (second - start_s) / 5) * (second < end_s - 1)
                loads[device] = load + chance.randint(-8, 8)
        for device, size_gib in used.items():
            run.holders(second, *[holder(100 + device, size_gib)] * bool(size_gib), device=device)
        host = on("pip", 0.3, network_received_bytes_per_s=chance.randint(30, 45) * MIB)
        if second >= 25:
            host = on(
                *(("cicc", 15) if second < BUILD_S else ("python", 9)), memory_bytes=(6 + second // 12) * GIB
            )
            host["cpu_cores"] = host["process_cores"] = host["cpu_cores"] + chance.random()
        run.samples([loads], used, host=host, power_w={d: 75 + 6 * load for d, load in loads.items()})
    for name, device, start_s, end_s, _, _ in tests:
        run.test(name, start_s, end_s - 0.1, "failed" if name == VICTIM else "passed", pid=100 + device)
        if name == VICTIM:
            counters = Counters("torch", f"GPU-{device}", end_bytes=66 * GIB, end_reserved_bytes=66 * GIB)
            sizes = {"requested_bytes": 16 * GIB, "total_bytes": 80 * GIB, "free_bytes": 27 * GIB // 2}
            run.add(
                Failure(
                    run.ns(end_s - 1.5),
                    "out_of_memory",
                    name,
                    f"{100 + device}:1",
                    **sizes,
                    counters=counters,
                )
            )
    return run.phase(0, "install").phase(25, "build").phase(BUILD_S, "tests").end(exit_status=1)


def main(output):
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.goto(write_page(showcase(), Path(folder)).as_uri())
        page.wait_for_selector("#tests td a")
        charts = page.locator("#timelines").bounding_box()
        down_to_charts = {"x": 0, "y": 0, "width": 1280, "height": charts["y"] + charts["height"] + 16}
        page.screenshot(path=output, full_page=True, clip=down_to_charts)


if __name__ == "__main__":
    main(sys.argv[1])
