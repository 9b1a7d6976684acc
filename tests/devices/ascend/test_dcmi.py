from tests.devices.common.test_libraries import UNSUPPORTED_IN_DCMI
from tests.devices.stand_ins.layouts import CARDS, MIB
from tests.devices.stand_ins.machine import figures_of
from tests.support.sources import (
    read_inventory,
    read_whole,
)


def test_a_310p_has_ddr_and_its_cards_power(machine):
    machine.install("dcmi", CARDS[:1])
    machine.driver.set(
        0, dcmi_get_device_hbm_info=UNSUPPORTED_IN_DCMI, dcmi_get_device_power_info=UNSUPPORTED_IN_DCMI
    )
    source, (devices, _) = machine.open("dcmi")
    assert figures_of(read_whole(source, devices)[0]) == (73, 1000 * MIB, 21000 * MIB, 61, 42.5)


def test_a_virtual_npu_has_neither_load_nor_its_chips_power(machine):
    machine.install("dcmi", CARDS[:1])
    machine.driver.set(0, is_virtual=1)
    source, (devices, _) = machine.open("dcmi")
    assert figures_of(read_whole(source, devices)[0]) == (None, *CARDS[0].figures[1:4], None)


def test_an_ascend_card_that_does_not_answer_costs_only_itself(machine):
    machine.install("dcmi")
    machine.driver.set(0, dcmi_get_device_id_in_card=-8005, dcmi_get_device_hbm_info=-8005)
    source, (devices, _) = machine.open("dcmi")
    assert [reading.status for reading in read_whole(source, devices)] == ["error", None, None]


def test_ascend_inventory_and_a_containers_numbers(machine):
    machine.install("dcmi", [CARDS[0]._replace(number=4), CARDS[1]._replace(number=6)])
    source, ((device,), _) = machine.open("dcmi", ASCEND_RT_VISIBLE_DEVICES="1")
    assert (device.index, device.aliases) == (6, ("/dev/davinci6",))
    assert device.inventory | read_inventory(source, device) == {
        "card_index": 15,
        "chip_index": 0,
        "cores": 20,
        "pci_address": CARDS[1].address,
        "roce_address": "192.0.2.7",
        "roce_netmask": "255.255.255.0",
        "roce_gateway": "192.0.2.1",
    }


def test_a_950_has_its_dies_id_and_the_address_of_a_network_device(machine):
    machine.install("dcmi v2", CARDS[:1])
    source, ((device,), _) = machine.open("dcmi v2")
    assert device.uuid == "NPU-00000000-00000000-00000000-00000000-0000001a"
    roce = {"roce_address": "198.51.100.9", "roce_netmask": "255.255.0.0", "roce_gateway": "198.51.100.1"}
    assert read_inventory(source, device) == roce
