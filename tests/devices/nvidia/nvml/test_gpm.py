"""Performance counters, on whole GPUs and on slices."""

import pytest

from ci_gpu.model.records import Sample
from tests.support.nvidia import GIB, MIB

COUNTERS = {"sm_activity": 9, "sm_occupancy": 2, "tensor_activity": 0, "dram_activity": 1}
TRAFFIC = {"pcie_mib_per_s": 3, "nvlink_mib_per_s": -1}


def means(device):
    names = (*COUNTERS, "pcie_bytes_per_s", "link_bytes_per_s")
    return {name: device[name]["mean"] for name in names if device[name]}


@pytest.mark.parametrize("is_slice", [False, True])
def test_full_utilization_is_reported_with_the_share_of_active_sms(program, nvidia, is_slice):
    unit = nvidia.add_gpu(gpm=1, sm_activity=77)
    if is_slice:
        unit = unit.add_slice()
        program.env["CUDA_VISIBLE_DEVICES"] = unit.uuid
    unit.set(utilization=100, memory_used_bytes=GIB, gpm=1, **COUNTERS, **TRAFFIC)
    sidecar = program.watch()
    program.wait_for_record(Sample, lambda sample: sample.readings[0].sm_activity is not None)
    program.stop(sidecar)
    assert program.records(Sample)[0].readings[0].sm_activity is None  # it takes two samples
    assert means(program.report()["devices"][0]) == COUNTERS | {"pcie_bytes_per_s": 6 * MIB}
    assert "100% utilization, 9% of multiprocessors active" in " ".join(program.run("report").stdout.split())
    assert nvidia.calls("nvmlGpmSampleFree") == nvidia.calls("nvmlGpmSampleAlloc")


def test_a_card_without_counters_or_with_impossible_ones_costs_only_those(program, nvidia):
    nvidia.add_gpu(utilization=50)
    nvidia.add_gpu(utilization=50, gpm=1, **COUNTERS | TRAFFIC | {"sm_activity": 4000})
    sidecar = program.watch()
    program.wait_for_record(Sample, lambda sample: sample.readings[-1].dram_activity is not None)
    program.stop(sidecar)
    old, odd = program.report()["devices"]
    assert (means(old), old["statuses"], old["utilization"]["mean"]) == ({}, [], 50)
    assert sorted(means(odd)) == ["dram_activity", "pcie_bytes_per_s", "sm_occupancy", "tensor_activity"]
    assert "multiprocessors" not in program.run("report").stdout.partition("\n\n")[0]
