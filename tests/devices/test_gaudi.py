from ci_gpu.devices import gaudi
from ci_gpu.model.records import Fault
from tests.devices.stand_ins import layouts
from tests.devices.stand_ins.layouts import CARDS


def test_gaudis_mask_holds_module_ids(machine):
    machine.install("hl-smi")
    rows = (
        f"{card.number}, {module}, id-{module}, {card.address}\n"
        for card, module in zip(CARDS, (6, 0, 3), strict=True)
    )
    machine.tool("hl-smi").answer("*module_id*", "".join(rows))
    devices = machine.open("hl-smi", HABANA_VISIBLE_MODULES="5,0,3")[1].devices
    assert [(d.index, d.uuid, d.mask_value) for d in devices] == [(1, "id-0", "0"), (2, "id-3", "3")]


def hl_smi_with_events(count):
    text = layouts.hl_smi(CARDS[:1]).replace("Uncorr. ECC ", "Uncor-Events").replace("73%  N/A", "73%  38%")
    return text.replace("   0  |", f"   {count}  |")


def test_gaudis_share_of_memory_is_no_compute_mode():
    assert "compute_mode" not in gaudi.parse_table(hl_smi_with_events(0))[0].inventory


def test_gaudis_new_events_are_a_fault_and_its_old_ones_are_not(machine):
    program, check = machine.program, ("check", "--fail-on", "hardware_fault", "--min-coverage", "0")
    machine.tool("hl-smi").answer("", hl_smi_with_events(2))
    sidecar = program.watch()
    program.wait_for_samples(3)
    program.stop(sidecar)
    assert program.run(*check).stderr == "ci-gpu: within budget\n"
    sidecar = program.watch()
    program.wait_for_samples(3)
    machine.tool("hl-smi").answer("", hl_smi_with_events(5))
    assert program.wait_for_record(Fault).code == 3
    program.stop(sidecar)
    program.run(*check, status=1)
