"""A made-up Trainium host: its sysfs, and what its `neuron-monitor` prints."""

import json

DEVICES = "sys/devices/virtual/neuron_device"
INSTANCE_ID = "i-0fedcba9876543210"


def memory_file(chip, core):
    return f"{DEVICES}/neuron{chip}/neuron_core{core}/stats/memory_usage/device_mem/total"


def hardware_file(chip, name):
    return f"{DEVICES}/neuron{chip}/stats/hardware/{name}"


def chip_files(chip, used_bytes_by_core, name="Trainium1"):
    folder = f"{DEVICES}/neuron{chip}"
    files = {
        "sys/module/neuron/version": "2.24.7.0",
        f"{folder}/info/architecture/device_name": name,
        f"{folder}/info/serial_number": f"{0x7A00_0000_0000_00A0 + chip:016x}",
        f"{folder}/stats/power/utilization": "POWER_STATUS_VALID,1700000000,10.00,50.00,30.00",
        hardware_file(chip, "mem_ecc_uncorrected"): 0,
        hardware_file(chip, "mem_ecc_repairable_uncorrected"): 0,
        hardware_file(chip, "sram_ecc_uncorrected"): 0,
    }
    for core, used_bytes in enumerate(used_bytes_by_core):
        stats = f"{folder}/neuron_core{core}/stats"
        files[memory_file(chip, core)] = used_bytes
        files[f"{stats}/memory_usage/device_mem/present"] = 4096
        files[f"{stats}/memory_usage/device_mem/peak"] = 15 << 30
        files[f"{stats}/other_info/nc_time_in_use/total"] = 123456  # it stands still, however busy the core
    return {path: f"{value}\n" for path, value in files.items()} | {f"dev/neuron{chip}": ""}


def runtime(pid, own, listed, period_s=0.9991, error=""):
    """`own` has the load and the bytes of its cores. It shows the rest of those `listed` as 0."""
    figures = dict.fromkeys(listed, (0, 0)) | own
    loads = {core: {"neuroncore_utilization": load} for core, (load, _) in figures.items()}
    sizes = {c: {"model_code": size // 4, "tensors": size - size // 4} for c, (_, size) in figures.items()}
    used = {"host": 1 << 29, "neuron_device": sum(size for _, size in own.values())}
    used["usage_breakdown"] = {"neuroncore_memory_usage": sizes}
    report = {
        "neuroncore_counters": {"period": period_s, "neuroncores_in_use": loads, "error": error},
        "memory_used": {"period": period_s, "neuron_runtime_used_bytes": used, "error": ""},
    }
    return {"pid": pid, "neuron_runtime_tag": str(pid), "error": "", "report": report}


def record(runtimes, device_count, cores_per_device=2, **hardware):
    hardware |= {"neuron_device_count": device_count, "neuroncore_per_device_count": cores_per_device}
    document = {
        "neuron_runtime_data": runtimes,
        "system_data": {},
        "instance_info": {"instance_id": INSTANCE_ID, "error": ""},
        "neuron_hardware_info": {"error": ""} | hardware,
    }
    return json.dumps(document) + "\n"


def print_records(tool, line, **options):
    """The tool refuses to run without a configuration that it can read."""
    check = 'grep -q neuroncore_counters "$2" || exit 1'
    tool.answer("-c *", line, **({"before": check, "every_s": 0.05} | options))
