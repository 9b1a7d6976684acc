"""The counters of back ends that cannot run here. tests/pytorch has CUDA's, on the real allocator."""

import pytest

from ci_gpu.inprocess.counters import Row
from ci_gpu.model import Counters
from ci_gpu.units import GIB, MIB
from tests.pytest_plugin.suite import PYTEST, QUIET, write_tests

# It caches nothing, and books its memory in the simulated driver.
TORCH = """
    import os, sys, types
    from tests.support.nvidia import Nvidia

    BACKEND, ALLOCATOR = os.environ["BACKEND"], os.environ["ALLOCATOR"]
    gpu, live, peak, total, count = Nvidia.attach().gpus[0], 0, 0, 0, 0

    def use(size):
        global peak, total, count
        gpu.hold(300 << 20)
        peak, total, count = max(peak, size), total + size, count + 1

    def stats(device):
        def pools(peak, total):
            peak, total = {"native": (peak, total), "async": (peak, 0), "none": (0, 0)}[ALLOCATOR]
            stat = {"current": 0, "peak": peak, "allocated": total, "freed": total}
            pooled = stat if ALLOCATOR == "native" else dict.fromkeys(stat, 0)
            return {"all": stat, "large_pool": pooled, "small_pool": dict.fromkeys(stat, 0)}

        sizes, counts = pools(peak, total), pools(int(ALLOCATOR == "native"), count)
        return {"allocated_bytes": sizes, "reserved_bytes": sizes, "allocation": counts, "segment": counts}

    def reset(device):
        global peak
        peak = 0

    for name in ("cuda", "xpu"):
        globals()[name] = types.SimpleNamespace(
            is_initialized=lambda name=name: name == BACKEND and count > 0,
            device_count=lambda: 1,
            memory_stats_as_nested_dict=stats,
            reset_peak_memory_stats=reset,
            max_memory_allocated=lambda device: stats(device)["allocated_bytes"]["all"]["peak"],
        )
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

    def use(size):
        Nvidia.attach().gpus[0].hold((60 << 30) + (300 << 20))
        peak = max(stats["peak_bytes_in_use"], size)
        stats.update(peak_bytes_in_use=peak, largest_alloc_size=peak, pool_bytes=60 << 30)
        stats["num_allocs"] += 1
"""
SUITE = """
    from {module} import use
    from tests.pytorch.job import be_seen
    def test_large(): use(8 << 30)
    def test_small(): use(2 << 30)
    def test_idle(): be_seen()
"""


def needs(program, *flags, module="torch", **variables):
    write_tests(program, SUITE.format(module=module))
    program.run("run", "--tests", *flags, "--", *PYTEST, *QUIET, CI_GPU_INTERVAL=1, **variables)
    tests = program.report()["tests"][:2]
    return [
        (t["memory_need_bytes"] and (t["memory_need_bytes"] - 300 * MIB) / GIB, t["memory_need_basis"])
        for t in tests
    ]


# ROCm goes by the name of cuda, and has no libcuda to ask.
@pytest.mark.parametrize(("backend", "flags"), [("cuda", ()), ("xpu", ()), ("xpu", ("--torch-peak",))])
def test_other_back_ends(program, nvidia, backend, flags):
    nvidia.add_gpu()
    write_tests(program, TORCH, "torch.py")
    assert needs(program, *flags, BACKEND=backend, ALLOCATOR="native") == [(8, "exact"), (2, "exact")]


@pytest.mark.parametrize(("flags", "least_gib"), [((), 8), (("--torch-peak",), 2)])
def test_totals_that_read_0_do_not_make_a_need_of_0(program, nvidia, flags, least_gib):
    nvidia.add_gpu()
    write_tests(program, TORCH, "torch.py")
    _, (size_gib, basis) = needs(program, *flags, BACKEND="cuda", ALLOCATOR="async")
    assert least_gib <= size_gib <= least_gib + 1
    assert basis == "upper_bound" or (flags and basis == "exact")


def test_counters_that_all_read_0_are_unknown(program, nvidia):
    nvidia.add_gpu()
    write_tests(program, TORCH, "torch.py")
    bases = {basis for _, basis in needs(program, "--torch-peak", BACKEND="cuda", ALLOCATOR="none")}
    assert bases <= {None, "sampled"}
    assert {test["framework_peak_bytes"] for test in program.report()["tests"]} == {None}


def test_jax_needs_what_it_uses_and_not_its_pool(program, nvidia):
    nvidia.add_gpu()
    write_tests(program, JAX, "jax.py")
    assert needs(program, module="jax") == [(8, "exact"), (8, "upper_bound")]


def test_the_plugin_sends_the_fields_in_the_order_that_the_sampler_takes_them():
    assert Row._fields == Counters._fields
