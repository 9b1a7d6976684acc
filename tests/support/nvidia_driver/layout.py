"""The file that the simulated driver and its handle share. The C structs are generated from these."""

import ctypes
import re
from pathlib import Path

SOURCES = Path(__file__).parent
MAX_UNITS = 320
CALLS = (
    "nvidia-smi",
    *sorted(
        name
        for file in ("nvml.c", "cuda.c")
        for name in re.findall(r"^(?:nvmlReturn_t|CUresult) (\w+)\(", (SOURCES / file).read_text(), re.M)
    ),
)
ACTIONS = ("NONE", "HANG", "CRASH", "FAIL", "NOISE", "DELAY")
KINDS = ("compute", "graphics", "mps")
Text = ctypes.c_char * 96


def _struct(name, numbers, /, **others):
    fields = [(field, ctypes.c_int64) for field in numbers.split()] + list(others.items())
    return type(name, (ctypes.Structure,), {"_fields_": fields})


ProcessMemory = _struct("Holder", "pid bytes kind mortal")
Unit = _struct(  # a GPU or a MIG slice
    "Unit",
    """present parent index minor utilization memory_used_bytes memory_reserved_bytes memory_total_bytes
    temperature_c power_mw power_limit_mw
    default_power_limit_mw energy_mj energy_since_us clock_mhz throttle_bits fan_percent
    ecc_corrected ecc_uncorrected remap_pending remap_failed recovery_action burst burst_us cpu_mask vgpu
    mig gpu_instance compute_instance cuda_visible speed gpm sm_activity sm_occupancy tensor_activity
    dram_activity pcie_mib_per_s nvlink_mib_per_s compute_mode""",
    uuid=Text,
    name=Text,
    holders=ProcessMemory * 32,
)
Rule = _struct("Rule", "action unit value hits", calls=ctypes.c_int8 * len(CALLS))
Xid = _struct("Xid", "unit code gpu_instance type")
State = _struct(
    "State",
    "unit_count rule_count xid_count cut_lines process_memory mps_servers context_bytes pid_offset",
    driver_version=Text,
    unknown_field=Text,
    units=Unit * MAX_UNITS,
    rules=Rule * 256,
    xids=Xid * 256,
    counts=ctypes.c_int64 * (MAX_UNITS + 1) * len(CALLS),  # the last column is for calls on no device
)


def c_header():
    lines = [
        "#include <stdint.h>",
        f"#define MAX_UNITS {MAX_UNITS}",
        f"enum {{ {', '.join(ACTIONS)} }};",
        f"enum {{ {', '.join(KINDS).upper()} }};",
        "#define CALL_NAMES { " + ", ".join(f'"{name}"' for name in CALLS) + " }",
    ]
    for struct in (ProcessMemory, Unit, Rule, Xid, State):
        members = " ".join(_member(*field) for field in struct._fields_)
        lines.append(f"typedef struct {{ {members} }} {struct.__name__};")
    return "\n".join(lines) + "\n"


def _member(name, kind):
    if issubclass(kind, ctypes.Array):
        return _member(f"{name}[{kind._length_}]", kind._type_)
    c_type = {ctypes.c_int64: "int64_t", ctypes.c_int8: "int8_t", ctypes.c_char: "char"}.get(
        kind, kind.__name__
    )
    return f"{c_type} {name};"
