import pytest

from ci_gpu.devices import metax
from ci_gpu.devices.capture.scrub import Scrubber
from ci_gpu.model.devices import Process
from tests.devices.stand_ins import layouts
from tests.devices.stand_ins.layouts import CARDS, DOUBLE_RULE, HELD_MIB, MIB, RULE
from tests.devices.stand_ins.machine import figures_of, read_all


def sliced_mx_smi(*slices):
    """GPU 0 is sliced, and its process runs on slice 3."""
    text = layouts.mx_smi(CARDS[:2]).replace("73%     Disabled", "73%     Enabled")
    header = "| Minor   GPU   sGPU-Id   Compute | Vram Quota | sGPU-Util |"
    rows = [f"| 01{at}   0   {at}   25% | {100 * at}/8000 MiB | {at}% |" for at in slices]
    table = (
        "\n".join(["", RULE, "| Sliced GPU |", RULE, header, DOUBLE_RULE, *rows, RULE, ""]) if slices else ""
    )
    return text.replace(f"{RULE}\n{RULE}", f"{RULE}\n{table}\n{RULE}").replace(
        "|  0        4242", "|  0-s3  4242"
    )


def test_a_lone_metax_slice_has_its_own_figures(machine):
    machine.tool("mx-smi").answer("", sliced_mx_smi(3))
    source, (found, _) = machine.open("mx-smi")
    card = f"metax-{CARDS[0].address}"
    assert [(d.index, d.parent_uuid) for d in found] == [(0, card), (1, None)]
    assert found[0].uuid == f"{card}-s3"
    assert list(map(figures_of, read_all(source, found))) == [
        (3, 300 * MIB, 8000 * MIB, None, None),
        CARDS[1].figures,
    ]
    for text in (sliced_mx_smi(3), Scrubber({}).text(sliced_mx_smi(3))):
        assert metax.parse_table(text)[0].processes == [Process(4242, HELD_MIB * MIB)]
    assert metax.parse_table(sliced_mx_smi(2))[0].processes == []


def test_a_renamed_column_of_slices_costs_its_figure_and_says_so():
    sliced, whole = metax.parse_table(sliced_mx_smi(3).replace("Vram Quota", "Vram Share"))
    assert (sliced.reading.utilization, sliced.reading.memory_used_bytes) == (3, None)
    assert "no known heading for memory" in sliced.warnings[0]
    assert whole.warnings == ()


@pytest.mark.parametrize("slices", [(), (2, 3)])
def test_a_shared_metax_card_says_whose_figures_they_may_be(machine, slices):
    machine.tool("mx-smi").answer("", sliced_mx_smi(*slices))
    program = machine.program
    assert "neighbour" not in machine.look("devices", CUDA_VISIBLE_DEVICES="1").stderr
    sidecar = program.watch(CUDA_VISIBLE_DEVICES="0")
    program.wait_for_samples(2)
    program.stop(sidecar)
    report = program.report()
    assert report["devices"][0]["utilization"]["max"] == 73
    assert [warning for warning in report["warnings"] if "may be a neighbour's" in warning]
