"""AWS Trainium and Inferentia. The way in is `SOURCES` and `select`.

Nothing here opens a device node, because that would take one of the device's few process slots.
"""

from ci_gpu.devices.neuron.from_monitor import NeuronMonitor
from ci_gpu.devices.neuron.from_sysfs import NeuronSysfs
from ci_gpu.devices.neuron.selection import select
from ci_gpu.devices.source import Source

__all__ = ["SOURCES", "select"]

SOURCES: dict[str, type[Source]] = {"neuron-monitor": NeuronMonitor, "neuron-sysfs": NeuronSysfs}
