"""XID errors, and the other events that the driver announces."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import pynvml

from ci_gpu.devices.nvidia.identity import is_whole
from ci_gpu.devices.nvidia.nvml.device_reader import DeviceReader
from ci_gpu.devices.nvidia.nvml.handle import Handle
from ci_gpu.devices.nvidia.nvml.health import read_recovery_action
from ci_gpu.devices.nvidia.xids import NVLINK_5_XIDS, describe_xid
from ci_gpu.model.devices import Health
from ci_gpu.model.records import Fault

# The types of event. The last two came with driver 565, and older bindings have no names for them.
_XID = 0x8
_UNAVAILABLE = 0x4000
_RECOVERY_ACTION = 0x8000
_WANTED = _XID | _UNAVAILABLE | _RECOVERY_ACTION
_UNKNOWN_XID = 999
_CLEANUP_XID = 45  # a program's work was cleaned up early
_NO_INSTANCE = 0xFFFFFFFF
_MAX_EVENTS_PER_TICK = 64


class NvmlEvents:
    """Receives the events of all of the job's cards, through one NVML event set."""

    def __init__(self, library: Handle) -> None:
        self._library = library
        self._set: Handle | None = None
        self._registered: dict[Handle, int] = {}  # the subscribed event types of each card
        self._event = pynvml.c_nvmlEventData_t()
        self._event_pointer = ctypes.byref(self._event)

    def register(self, card: Handle) -> None:
        """Subscribes to a card's events, unless that has been done."""
        if self._set is None:
            pointer = self._library.ask("nvmlEventSetCreate")
            if pointer is None:
                return
            self._set = Handle(card.session, pointer)
        if card in self._registered:
            return
        event_types = _WANTED
        card.ask("nvmlDeviceRegisterEvents", event_types, *self._set.pointer)
        if card.error:  # one unsupported type makes the whole registration fail
            supported = card.ask("nvmlDeviceGetSupportedEventTypes")
            event_types = supported & _WANTED if supported else _XID
            card.ask("nvmlDeviceRegisterEvents", event_types, *self._set.pointer)
        if not card.error:
            self._registered[card] = event_types

    def reports_xids(self, card: Handle | None) -> bool:
        """Whether the subscription to the card's XID errors succeeded."""
        return card in self._registered and bool(self._registered[card] & _XID)

    def read(self, readers: Sequence[DeviceReader]) -> Iterator[Fault | Health]:
        """Yields the faults and health changes of these devices, without duplicates.

        It starts with the event that `take_event` has just read, and goes on with the pending ones.
        """
        reported: list[Fault | Health] = []  # some XIDs repeat for each open channel
        for count in range(_MAX_EVENTS_PER_TICK):
            if count > 0 and not self.take_event():
                return
            for reader in readers:
                meaning = _meaning_for(reader, self._event)
                if meaning is not None and meaning not in reported:
                    reported.append(meaning)
                    yield meaning

    def take_event(self) -> bool:
        """Reads the next event without waiting, and returns whether there was one."""
        if self._set is None or not self._registered:
            return False
        if self._set.call("nvmlEventSetWait_v2", self._event_pointer, 0):
            return True
        if self._set.error == pynvml.NVML_ERROR_UNKNOWN:
            self.close()  # the event set is broken; the next health read creates a new one
        return False

    def close(self) -> None:
        """Frees the event set, which ends every subscription."""
        if self._set:
            events = self._set
            self._set = None
            self._registered.clear()
            events.ask("nvmlEventSetFree")


def _meaning_for(reader: DeviceReader, event: Any) -> Fault | Health | None:
    """Turns an event into a fault or a change of health, or None if it does not concern this device.

    A fault's time is left at 0, for the sampler to set.
    """
    card = reader.card
    uuid = reader.device.uuid
    code = event.eventData
    if card is None or _address(card.pointer[0]) != _address(event.device):
        return None
    if event.eventType == _RECOVERY_ACTION:
        return Health(uuid, recovery_action=read_recovery_action(card))
    if event.eventType == _UNAVAILABLE:
        return Fault(0, uuid, "lost", "hardware", "the driver says that the GPU is unavailable")
    needs_recovery = code in NVLINK_5_XIDS and read_recovery_action(card) not in (None, "none")
    blame, meaning = describe_xid(code, needs_recovery)
    is_application_error = blame == "application" or code == _CLEANUP_XID
    if _may_be_for_another_slice(reader, event.gpuInstanceId, is_application_error):
        return None
    if code == _UNKNOWN_XID:
        return Fault(0, uuid, "xid", blame, "an XID error of unknown number")
    return Fault(0, uuid, "xid", blame, f"XID {code}: {meaning}", code)


def _may_be_for_another_slice(reader: DeviceReader, gpu_instance: int, is_application_error: bool) -> bool:
    """Whether an XID error on a split GPU may belong to a slice other than the reader's."""
    if is_whole(reader.device) or gpu_instance == reader.gpu_instance:
        return False
    if gpu_instance == _NO_INSTANCE:
        return is_application_error  # card-level faults affect every slice
    return True


def _address(pointer: Any) -> int | None:
    return ctypes.cast(pointer, ctypes.c_void_p).value
