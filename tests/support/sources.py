"""Asks a source in the test's own process for all that a probe would, with no limit of time."""

import time

from ci_gpu.devices.common.lock_budget import LockBudget
from ci_gpu.devices.host import Host
from ci_gpu.model.records import Fault
from ci_gpu.sampler.supervisor.faults import FaultDetector
from ci_gpu.system.clock import Clock


def make_host(environ, sysroot="/", interval_s=1, **fields):
    return Host(environ, Clock(), LockBudget(time.monotonic), str(sysroot), interval_s, **fields)


def read_whole(source, devices):
    """A tick's readings with their sensors, and without their times."""
    sensors = vars(source).setdefault("sensors_by_uuid", {})
    by_uuid, readings = {device.uuid: device for device in devices}, []
    for reading in source.read(devices):
        if reading.uuid not in sensors:
            sensors[reading.uuid] = source.sensors(by_uuid[reading.uuid])
        figures = reading._asdict() | {"read_start_ns": None, "read_end_ns": None}
        for sensor in sensors[reading.uuid] if reading.status != "lost" else ():
            sensor(figures)
        readings.append(reading._replace(**figures))
    return readings


def read_inventory(source, device):
    return {key: value for part in source.inventory(device) for key, value in part.items()}


def read_memory(source, devices):
    if not source.reads_memory_alone:
        return None
    return {device.uuid: used for device in devices if (used := source.read_memory(device)) is not None}


def read_processes(source, device):
    source.host.lock_budget.is_lifted = True
    try:
        return source.read_processes(device, None)
    finally:
        source.host.lock_budget.is_lifted = False


def read_faults(source, devices):
    """Those that are new since the last call."""
    detector, now_ns = vars(source).setdefault("detector", FaultDetector()), source.host.clock.now_ns()
    news = [*source.read_events(devices), *(part for d in devices for part in source.read_health(d, now_ns))]
    return [f for item in news for f in ([item] if isinstance(item, Fault) else detector.in_health(item))]
