"""The sysfs of made-up AMD and Hygon hosts."""

from tests.devices.stand_ins.layouts import HELD_MIB, MIB


def card_files(card, pci_vendor=0x1002):
    folder = f"sys/class/drm/card{card.number + 1}/device"
    files = {
        "vendor": f"{pci_vendor:#x}",
        "uevent": f"DRIVER=amdgpu\nPCI_ID={pci_vendor:X}:74A1\nPCI_SLOT_NAME={card.address}",
        "unique_id": f"{card.serial:x}",
        "product_name": "Instinct MI300X",
        "gpu_busy_percent": card.load,
        "mem_busy_percent": 5,
        "mem_info_vram_used": card.used_mib * MIB,
        "mem_info_vram_total": card.total_mib * MIB,
        "mem_info_gtt_used": 700 * MIB,
        "mem_info_gtt_total": 8000 * MIB,
        f"drm/renderD{128 + 8 * card.number}/dev": "226:128",
        "hwmon/hwmon7/temp2_label": "junction",
        "hwmon/hwmon7/temp2_input": card.celsius * 1000,
        "hwmon/hwmon7/temp3_label": "mem",
        "hwmon/hwmon7/temp3_input": 29000,
        "hwmon/hwmon7/power1_input": card.watts * 10**6,
        "hwmon/hwmon7/power1_cap": 750 * 10**6,
        "hwmon/hwmon7/freq1_input": 2100 * 10**6,
    }
    return {f"{folder}/{name}": f"{content}\n" for name, content in files.items()}


def node_files(node, card, partition=0, pci_vendor=0x1002):
    folder, minor = f"sys/class/kfd/kfd/topology/nodes/{node}", 128 + 8 * card.number + partition
    properties = {
        "simd_count": 1216,
        "simd_per_cu": 4,
        "gfx_target_version": 90402,
        "vendor_id": pci_vendor,
        "location_id": card.bus << 8 | partition,
        "domain": 0,
        "drm_render_minor": minor,
        "unique_id": card.serial,
    }
    holders = {f"sys/class/kfd/kfd/proc/{card.pid}/vram_{5000 + node}": HELD_MIB * MIB}
    return (holders if card.pid and not partition else {}) | {
        f"{folder}/properties": "".join(f"{key} {value}\n" for key, value in properties.items()),
        f"{folder}/gpu_id": 5000 + node,
        f"{folder}/mem_banks/0/properties": f"heap_type 1\nsize_in_bytes {16384 * MIB}\n",
        f"dev/dri/renderD{minor}": "",
    }


def amd_tree(cards, pci_vendor=0x1002):
    """KFD lists the cards in the order given. Its numbers pass 9, where sorting them as text goes wrong."""
    files = {"sys/class/kfd/kfd/topology/nodes/0/properties": "cpu_cores_count 64\nsimd_count 0\n"}
    for node, card in enumerate(cards, start=8):
        files |= card_files(card, pci_vendor) | node_files(node, card, pci_vendor=pci_vendor)
    return files
