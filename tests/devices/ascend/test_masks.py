import pytest


@pytest.mark.parametrize("case", ["dcmi", "npu-smi"])
@pytest.mark.parametrize(
    ("mask", "indexes"),
    [("0, 2", [0, 2]), ("1,7,0", [1]), ("1,NPU", [1]), ("2,1", None), ("0,2,1", None), ("1,1", None)],
)
def test_ascends_mask_must_rise(machine, case, mask, indexes):
    machine.install(case)
    devices = machine.open(case, ASCEND_RT_VISIBLE_DEVICES=mask)[1].devices
    assert [device.index for device in devices] == (indexes or [])
    assert ["ASCEND_RT_VISIBLE_DEVICES" in warning for warning in machine.warnings] == [True] * (not indexes)


def test_wait_names_a_mask_that_falls(machine):
    machine.install("npu-smi")
    done = machine.look("wait", "--free", "1GiB", status=3, ASCEND_RT_VISIBLE_DEVICES="2,0")
    assert "the numbers in ASCEND_RT_VISIBLE_DEVICES rise" in done.stderr
