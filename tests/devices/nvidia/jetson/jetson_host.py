"""The sysfs of made-up Jetsons."""

from typing import NamedTuple

ZONE = "sys/class/thermal/thermal_zone10/temp"
HWMON = "sys/bus/i2c/devices/1-0040/hwmon/hwmon3"
SERIAL = "1421999000123"
NVML_UUID = "0f5e0c2a-1111-5222-8333-444455556666"


class Module(NamedTuple):
    release: int
    devfreq: str
    load_file: str | None
    zone_type: str
    rail: str


NANO = Module(32, "57000000.gpu", "sys/devices/gpu.0/load", "GPU-therm", "POM_5V_GPU")
AGX_XAVIER = Module(35, "17000000.gv11b", "sys/devices/platform/gpu.0/load", "GPU-therm", "GPU")
ORIN_NANO = Module(
    36, "17000000.gpu", "sys/class/devfreq/17000000.gpu/device/load", "gpu-thermal", "VDD_CPU_GPU_CV"
)
AGX_ORIN = ORIN_NANO._replace(rail="VDD_GPU_SOC")
THOR = Module(38, "gpu-gpc-0", None, "gpu-thermal", "VDD_GPU")


def rail_files(module, milliwatts_by_rail):
    files = {}
    for channel, (rail, milliwatts) in enumerate(milliwatts_by_rail.items()):
        if module.release < 35:
            folder = f"sys/bus/i2c/devices/6-004{channel // 3}/iio:device{channel // 3}"
            files |= {
                f"{folder}/rail_name_{channel % 3}": rail,
                f"{folder}/in_power{channel % 3}_input": milliwatts,
            }
        else:
            folder, n = HWMON.replace("0040", f"004{channel // 3}"), channel % 3 + 1
            files |= {
                f"{folder}/in{n}_label": rail,
                f"{folder}/in{n}_input": 1000 if milliwatts % 5 else 5000,
            }
            files |= {f"{folder}/curr{n}_input": milliwatts if milliwatts % 5 else milliwatts // 5}
            files |= {f"{folder}/in7_label": "sum of shunt voltages"}
    return files


def board_files(module, load=63, celsius=53.5, watts=4.5, used_kib=None, rails=None):
    """Beside the GPU's own files are those of a video engine, the CPU's zone and the board's whole supply."""
    memory = "MemTotal:  7802880 kB\nMemAvailable:  1469440 kB\n"
    memory += "" if used_kib is None else f"NvMapMemFree:  1024 kB\nNvMapMemUsed:  {used_kib} kB\n"
    files = {
        "etc/nv_tegra_release": f"# R{module.release} (release), REVISION: 4.3, GCID: 1, BOARD: generic",
        "sys/devices/soc0/family": "Tegra",
        "proc/meminfo": memory,
        "sys/class/devfreq/15340000.vic/device/load": 999,
        "sys/class/devfreq/15340000.vic/cur_freq": 115_200_000,
        f"sys/class/devfreq/{module.devfreq}/cur_freq": 624_750_000,
        "sys/class/thermal/thermal_zone2/type": "cpu-thermal",
        "sys/class/thermal/thermal_zone2/temp": 99000,
        ZONE.replace("/temp", "/type"): module.zone_type,
        ZONE: round(celsius * 1000),
        **rail_files(module, rails or {"VDD_IN": 12480, module.rail: round(watts * 1000), "NC": 0}),
        **({module.load_file: round(load * 10)} if module.load_file else {}),
    }
    tree = {"model": "NVIDIA Jetson Developer Kit\0", "serial-number": f"{SERIAL}\0"}
    return {path: f"{value}\n" for path, value in files.items()} | {
        f"proc/device-tree/{name}": text for name, text in tree.items()
    }
