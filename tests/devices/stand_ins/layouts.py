"""The vendors' layouts, filled with the figures of made-up cards."""
# ruff: noqa: E501 - a table's line is kept whole

import json
from typing import NamedTuple

MIB = 1 << 20


class Card(NamedTuple):
    number: int
    load: int
    used_mib: int
    total_mib: int
    celsius: int
    watts: int
    bus: int
    pid: int | None = None

    @property
    def address(self):
        return f"0000:{self.bus:02x}:00.0"

    @property
    def serial(self):
        return 0x0ABC_0000_0000_0001 + (self.bus << 40)

    @property
    def uuid(self):
        return f"{self.bus:02x}c0ffee-1111-2222-3333-444455556666"

    @property
    def figures(self):
        return self.load, self.used_mib * MIB, self.total_mib * MIB, self.celsius, self.watts


CARDS = (
    Card(0, 73, 12345, 32768, 61, 187, 0x1A, pid=4242),
    Card(1, 0, 0, 32768, 34, 52, 0x3B),
    Card(2, 100, 30001, 49152, 78, 296, 0xC4),
)
COMMAND = "/home/kim/train.py"
HELD_MIB = 9876
RULE = "+" + "-" * 77 + "+"
DOUBLE_RULE = "|" + "=" * 77 + "|"


def _table(banner, header, rows, process_header=(), process_rows=()):
    lines = [RULE, *banner, RULE, *header, DOUBLE_RULE]
    for row in rows:
        lines += [*row, RULE]
    if process_header:
        idle = ["|  No running processes found    |"]
        lines += [RULE, *process_header, DOUBLE_RULE, *(process_rows or idle), RULE]
    return "\n".join(lines) + "\n"


def _holders(cards, template):
    return [template.format(c=card, command=COMMAND, held=HELD_MIB) for card in cards if card.pid]


def _rows(cards, *templates):
    return [[template.format(c=card) for template in templates] for card in cards]


def npu_smi(cards):
    return _table(
        ["| npu-smi 24.1.0.3                 Version: 24.1.0.3     |"],
        [
            "| NPU   Name    | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|",
            "| Chip          | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |",
        ],
        _rows(
            cards,
            "| {c.number}     910B3   | OK            | {c.watts:<11.1f} {c.celsius}      7    / 9    | ",
            "| 0             | {c.address}  | {c.load:<11} 0    / 0    {c.used_mib:<5}/ {c.total_mib}  | ",
        ),
        ["| NPU     Chip  | Process id    | Process name             | Process memory(MB)      |"],
        _holders(cards, "| {c.number}       0     | {c.pid}          | {command}  | {held}     |"),
    )


def npu_smi_duo(cards):
    """Two chips to a card, which share its address and have neither HBM nor a power of their own."""
    return _table(
        ["| npu-smi 25.0.1                   Version: 25.0.1       |"],
        [
            "| NPU     Name   | Health          | Power(W)     Temp(C)           Hugepages-Usage(page) |",
            "| Chip    Device | Bus-Id          | AICore(%)    Memory-Usage(MB)                        |",
        ],
        [
            [
                f"| {c.number // 2 + 4}       310P3  | OK      | NA           {c.celsius}      0     / 0     |",
                f"| {c.number % 2}  {c.number} | 0000:0{c.number // 2}:00.0 | {c.load} {c.used_mib} / {c.total_mib} |",
            ]
            for c in cards
        ],
    )


def hl_smi(cards):
    return _table(
        ["| HL-SMI Version:      hl-1.18.0-fw-53.1.1.1 |", "| Driver Version:             1.18.0-ee698fb |"],
        [
            "| AIP  Name        Persistence-M| Bus-Id        Disp.A | Volatile Uncorr. ECC |",
            "| Fan  Temp  Perf  Pwr:Usage/Cap|         Memory-Usage | AIP-Util  Compute M. |",
        ],
        _rows(
            cards,
            "|   {c.number}  HL-225              N/A  | {c.address}     N/A |                   0  |",
            "| N/A   {c.celsius}C   N/A   {c.watts}W / 600W | {c.used_mib}Mib / {c.total_mib}Mib | {c.load}%  N/A |",
        ),
        [
            "| Compute Processes:                AIP Memory |",
            "|  AIP   PID   Type   Process name    Usage    |",
        ],
        [
            *_holders(cards, "|   {c.number}       {c.pid}   C    {command}        {held}MiB |"),
            *(f"|   {c.number}        N/A   N/A    N/A          N/A        |" for c in cards if not c.pid),
        ],
    )


def ixsmi(cards):
    return _table(
        ["|  IX-ML: 4.2.0       Driver Version: 4.2.1       CUDA Version: 10.2           |"],
        [
            "| GPU  Name                     | Bus-Id               | Clock-SM  Clock-Mem  |",
            "| Fan  Temp  Perf  Pwr:Usage/Cap|      Memory-Usage    | GPU-Util  Compute M. |",
        ],
        _rows(
            cards,
            "| {c.number}    Iluvatar BI-V150         | 0000{c.address}     | 1500MHz   1600MHz    |",
            "| 15%  {c.celsius}C   P0  {c.watts}W / 350W | {c.used_mib}MiB / {c.total_mib}MiB | {c.load}%  Default |",
        ),
        ["| Processes:                      GPU Memory |", "|  GPU     PID    Process name    Usage(MiB) |"],
        _holders(cards, "|    {c.number}       {c.pid}      {command} --lr 3     {held}       |"),
    )


def cnmon(cards):
    return _table(
        ["| CNMON v4.20.9                                                                |"],
        [
            "| Card  VF  Name       Firmware | Inited        Driver | Util        Ecc-Error |",
            "| Fan   Temp      Pwr:Usage/Cap |         Memory-Usage |         vMemory-Usage |",
        ],
        _rows(
            cards,
            "| {c.number}     /   MLU370-S4    v1.1.4 | On           v4.20.9 | {c.load}%          N/A       |",
            "| 21%  {c.celsius}C  {c.watts} W/ 350 W | {c.used_mib} MiB/ {c.total_mib} MiB | 777 MiB/99999 MiB |",
        ),
        [
            "| Processes:                                    |",
            "|  Card  VF  PID  Command Line  MLU Memory Usage |",
        ],
        _holders(cards, "|  {c.number}     /   {c.pid}   {command}       {held} MiB  |"),
    )


def mx_smi(cards):
    return _table(
        [
            "| MX-SMI 2.2.3    Kernel Mode Driver Version: 3.0.11 |",
            "| MACA Version: 3.1.0.14   BIOS Version: 1.2 |",
        ],
        [
            "| Board       Name | GPU   Persist-M | Bus-id              | GPU-Util      sGPU-M |",
            "| Pwr:Usage/Cap    | Temp       Perf | Memory-Usage        | GPU-State            |",
        ],
        _rows(
            cards,
            "| 7     MetaX C500 | {c.number}           Off | {c.address}        | {c.load}%     Disabled |",
            "| {c.watts}W / 350W  | {c.celsius}C     P0 | {c.used_mib}/{c.total_mib} MiB   | Available    |",
        ),
        [
            "| Process:                    |",
            "|  GPU   PID   Process Name   GPU Memory |",
            "|     Usage(MiB)     |",
        ],
        _holders(cards, "|  {c.number}        {c.pid}         {command}          {held}      |"),
    )


def gmi_table(cards):
    header = [
        "ID   Name           |PCIe                |%GPU  Mem",
        "     Device Type    |Pcie Lane Width     |Temp  MPC Capable",
        "                                         |      ECC Mode",
    ]
    rows = _rows(
        cards,
        "{c.number}    MTT S4000      |0000{c.address}    |{c.load}%   {c.used_mib}MiB({c.total_mib}MiB)",
        "     Physical       |16x(16x)            |{c.celsius}C   YES",
        "                                         |      N/A",
    )
    holders = _holders(cards, "{c.number}    {c.pid}      {command}          {held}MiB")
    processes = ["Processes:", "ID   PID       Process name          GPU Memory", "      Usage"]
    return _table(["    mthreads-gmi:2.1.0       Driver Version:3.1.0"], header, rows, processes, holders)


def gmi_json(cards):
    gpus = [
        {
            "Index": str(c.number),
            "Product Name": "MTT S4000",
            "GPU UUID": c.uuid,
            "Serial Number": f"MX77ZZ{c.bus}",
            "PCI": {"Bus ID": f"0000{c.address}"},
            "FB Memory Usage": {"Total": f"{c.total_mib}MiB", "Used": f"{c.used_mib}MiB"},
            "Utilization": {"Gpu": f"{c.load}%", "Memory": "9%"},
            "Temperature": {"GPU Current Temp": f"{c.celsius}C"},
            "Power Readings": {"Power Draw ": f"{c.watts:.2f}W", "Current Power Limit": "450.00W"},
        }
        for c in cards
    ]
    return json.dumps({"Driver Version": "3.1.0-server", "GPU": gpus}, indent=4) + "\n"


def ixsmi_csv(cards):
    row = "{c.number}, Iluvatar BI-V150, {c.total_mib} MiB, {c.used_mib} MiB, {c.load} %, {c.celsius} C"
    return "".join((row + ", GPU-{c.uuid}, {c.watts} W\n").format(c=card) for card in cards)


def hl_smi_csv(cards):
    row = "{c.number}, HL-225, {c.load} %, {c.used_mib} MiB, {c.total_mib} MiB, {c.celsius} C, {c.watts} W\n"
    return "".join(row.format(c=card) for card in cards)


def rocm_smi(cards):
    listed = {
        f"card{c.number}": {
            "Unique ID": hex(c.serial),
            "Temperature (Sensor junction) (C)": f"{c.celsius:.1f}",
            "Current Socket Graphics Package Power (W)": f"{c.watts:.1f}",
            "GPU use (%)": str(c.load),
            "PCI Bus": c.address.upper(),
            "VRAM Total Memory (B)": str(c.total_mib * MIB),
            "VRAM Total Used Memory (B)": str(c.used_mib * MIB),
            "Card series": "Instinct MI300X",
        }
        for c in cards
    }
    return json.dumps(listed | {"system": {"Driver version": "6.8.5"}}) + "\n"


def hy_smi_json(cards):
    """With the tool's missing commas and empty keys."""
    card = (
        '"card{c.number}": {{"Card Series": "BW", "Unique ID": "{c.serial:x}", '
        '"Average Graphics Package Power (W)": "{c.watts}.0""Average Memory Power (W)": "11.0", '
        '"Temperature (Sensor edge) (C)": "{c.celsius}.0", "HCU use (%)": "{c.load}.0", "": "", "": "", '
        '"vram Total Memory (MiB)": "{c.total_mib}", "vram Total Used Memory (MiB)": "{c.used_mib}"}}'
    )
    return "{" + ", ".join(card.format(c=c) for c in cards) + "}\n"


def hy_smi_table(cards):
    rows = (
        f"{c.number}    {c.celsius}.0C   {c.watts}.0W   auto   400.0W   41%   {c.load}.0%   Normal  "
        for c in cards
    )
    header = "DCU     Temp     AvgPwr     Perf     PwrCap     VRAM%      DCU%      Mode     "
    return "\n".join(["==== System Management Interface ====", header, *rows, "==== End of SMI Log ====", ""])


def amd_smi_metric(cards, release=7, **usage):
    def amount(value, unit):
        return value if release == 6.0 else {"value": value, "unit": unit}

    load, power = ("gfx_usage", "current_power") if release == 6.0 else ("gfx_activity", "socket_power")
    gpus = [
        {
            "gpu": c.number,
            "usage": {load: amount(c.load, "%"), "umc_activity": amount(5, "%"), **usage},
            "power": {power: amount(c.watts, "W")},
            "temperature": {"edge": "N/A", "hotspot": amount(c.celsius, "C"), "mem": amount(29, "C")},
            "mem_usage": {"total_vram": amount(c.total_mib, "MB"), "used_vram": amount(c.used_mib, "MB")},
        }
        for c in cards
    ]
    return json.dumps({"gpu_data": gpus} if release >= 7 else gpus, indent=4) + "\n"


def amd_smi_static(cards):
    gpus = [
        {
            "gpu": c.number,
            "asic": {"market_name": "Instinct MI300X", "asic_serial": f"0x{c.serial:016X}"},
            "bus": {"bdf": c.address},
            "driver": {"version": "Linuxversion6.8.0-1-generic(builder@farm-7)"},
        }
        for c in cards
    ]
    return json.dumps({"gpu_data": gpus}, indent=4) + "\n"


def xpu_smi_device(card):
    name = "Intel(R) Data Center GPU Flex 170"
    return {"device_id": card.number, "device_name": name, "pci_bdf_address": card.address, "uuid": card.uuid}


def xpu_smi_dump(cards):
    header = (
        "Timestamp, DeviceId, GPU Utilization (%), GPU Power (W), GPU Frequency (MHz), "
        "GPU Core Temperature (Celsius Degree), GPU Memory Used (MiB)\n"
    )
    row = "06:14:46.000,    {c.number}, {c.load}.00, {c.watts}.00, 2050, {c.celsius}.00, {c.used_mib}.00\n"
    return header + "".join(row.format(c=card) for card in cards)
