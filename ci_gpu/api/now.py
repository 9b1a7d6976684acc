"""`ci_gpu.snapshot`: reads the current state of the devices."""

import os
from dataclasses import fields

from ci_gpu.api.values import Device, Error
from ci_gpu.api.warnings import refuse, warn
from ci_gpu.model.errors import UserError
from ci_gpu.model.metrics import Reading
from ci_gpu.sampler.supervisor.snapshot import DeviceState, SnapshotReader
from ci_gpu.settings.given import resolve_settings


def snapshot() -> list[Device]:
    """Reads the job's devices once.

    If no device is found, returns an empty list and logs the reason to the `ci_gpu` logger.
    """
    environ = dict(os.environ)
    try:
        with SnapshotReader(resolve_settings(environ, {}, ("devices",), refuse), environ) as reader:
            found = reader.look()
    except UserError as error:
        raise Error(str(error)) from None
    for problem in found.problems:
        warn(problem)
    return list(map(_device, found.devices))


def _device(state: DeviceState) -> Device:
    reading = state.reading or Reading(state.device.uuid)
    known = state.device._asdict() | reading._asdict()
    return Device(**{field.name: known[field.name] for field in fields(Device)})
