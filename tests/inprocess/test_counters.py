"""The counters of back ends that cannot run here. tests/pytorch has CUDA's, on the real allocator."""

import pytest

from ci_gpu.inprocess.counter_row import CounterRow
from ci_gpu.model.records import Counters
from ci_gpu.model.units import GIB, MIB
from tests.pytest_plugin.suite import LEAN, PYTEST, write_tests

# It caches nothing, and books its memory in the simulated driver. Its stats have only XPU's keys.
TORCH = """
    import os, sys, types
    from tests.support.nvidia import Nvidia

    BACKEND, ALLOCATOR = os.environ["BACKEND"], os.environ["ALLOCATOR"]
    gpu, peak, total = Nvidia.attach().gpus[0], 0, 0

    def use(size):
        global peak, total
        gpu.hold(300 << 20)
        peak, total = max(peak, size), total + size

    def stats(device):
        counted = {"native": (peak, total), "cudaMallocAsync": (peak, 0), "pluggable": (0, 0)}[ALLOCATOR]
        stat = {"current": 0, "peak": counted[0], "allocated": counted[1], "freed": counted[1]}
        requested = stat if ALLOCATOR == "native" else dict.fromkeys(stat, 0)
        names = dict.fromkeys(("allocated_bytes", "reserved_bytes", "active_bytes"), stat)
        names["requested_bytes"] = requested
        return {name: {"all": dict(each)} for name, each in names.items()}

    def reset(device):
        global peak
        peak = 0

    _C = sys.modules["torch._C"] = types.ModuleType("torch._C")
    vars(_C)[f"_{BACKEND}_getAllocatorBackend"] = lambda: ALLOCATOR
    for name in ("cuda", "xpu"):
        globals()[name] = types.SimpleNamespace(
            is_initialized=lambda name=name: name == BACKEND and total > 0, device_count=lambda: 1
        )
    if "EXTENSION" not in os.environ:
        vars(_C).update({f"_{BACKEND}_memoryStats": stats, f"_{BACKEND}_resetPeakMemoryStats": reset})
        highest = lambda: vars(_C)[f"_{BACKEND}_memoryStats"](0)["allocated_bytes"]["all"]["peak"]
    else:
        vars(xpu).update(memory_stats_as_nested_dict=stats, reset_peak_memory_stats=reset)
        highest = lambda: xpu.memory_stats_as_nested_dict(0)["allocated_bytes"]["all"]["peak"]
"""
JAX = """
    import sys, types
    from tests.support.nvidia import Nvidia

    names = "bytes_in_use peak_bytes_in_use num_allocs largest_alloc_size pool_bytes"
    stats = dict.fromkeys(names.split(), 0)
    is_started = lambda: stats["num_allocs"] > 0
    sys.modules["jax._src.xla_bridge"] = types.SimpleNamespace(backends_are_initialized=is_started)

    def local_devices():
        assert is_started()
        return [types.SimpleNamespace(platform="gpu", local_hardware_id=0, memory_stats=stats.copy)]

    highest = lambda: stats["peak_bytes_in_use"]

    def use(size):
        Nvidia.attach().gpus[0].hold((60 << 30) + (300 << 20))
        peak = max(stats["peak_bytes_in_use"], size)
        stats.update(peak_bytes_in_use=peak, largest_alloc_size=peak, pool_bytes=60 << 30)
        stats["num_allocs"] += 1
"""
SUITE = """
    from {module} import highest, use
    from tests.pytorch.job import be_seen
    def test_large(): use(8 << 30)
    def test_small(): use(2 << 30)
    def test_idle(): be_seen()
    def test_sees_the_highest_peak(): assert highest() == {highest_gib} << 30
"""


def figures(program, module="torch", highest_gib=8, **variables):
    """Of the first two tests: own memory and need in GiB, without the context, and the need's basis."""
    write_tests(program, SUITE.format(module=module, highest_gib=highest_gib))
    program.run("run", "--tests", "--", *PYTEST, *LEAN, CI_GPU_INTERVAL=1, WARM_PYTEST=1, **variables)
    return [
        (
            test["memory_own_bytes"] and test["memory_own_bytes"] / GIB,
            test["memory_need_bytes"] and round(test["memory_need_bytes"] / GIB),
            test["memory_need_basis"],
        )
        for test in program.report()["tests"][:2]
    ]


# ROCm goes by the name of cuda, and has no libcuda to ask.
@pytest.mark.parametrize(
    "variables",
    [
        {"BACKEND": "cuda", "ALLOCATOR": "native"},
        {"BACKEND": "cuda", "ALLOCATOR": "cudaMallocAsync"},
        {"BACKEND": "xpu", "ALLOCATOR": "native"},
        {"BACKEND": "xpu", "ALLOCATOR": "native", "EXTENSION": "1"},
    ],
)
def test_other_back_ends(program, nvidia, variables):
    nvidia.add_gpu()
    write_tests(program, TORCH, "torch.py")
    assert [each[:2] for each in figures(program, **variables)] == [(8, 8), (2, 2)]


def test_counters_that_all_read_0_are_unknown(program, nvidia):
    nvidia.add_gpu()
    write_tests(program, TORCH, "torch.py")
    found = figures(program, highest_gib=0, BACKEND="cuda", ALLOCATOR="pluggable")
    assert {(own, basis) for own, _, basis in found} <= {(None, None), (None, "sampled")}
    assert {test["framework_peak_bytes"] for test in program.report()["tests"]} == {None}


def test_jax_needs_what_it_uses_and_not_its_pool(program, nvidia):
    nvidia.add_gpu()
    write_tests(program, JAX, "jax.py")
    assert figures(program, module="jax") == [(8, 8, "exact"), (None, None, None)]
    assert program.report()["tests"][1]["memory_held_bytes"] == 60 * GIB + 300 * MIB


def test_the_plugin_sends_the_fields_in_the_order_that_the_sampler_takes_them():
    assert CounterRow._fields == Counters._fields
