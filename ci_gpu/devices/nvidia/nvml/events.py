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

# The last two came with driver 565, and older bindings have no names for them.
_XID = 0x8
_UNAVAILABLE = 0x4000
_RECOVERY_ACTION = 0x8000
_WANTED = _XID | _UNAVAILABLE | _RECOVERY_ACTION
_UNKNOWN_XID = 999
_NO_INSTANCE = 0xFFFFFFFF
_MAX_EVENTS_PER_TICK = 64


class Events:
    """One event set, for all of the job's cards."""

    def __init__(self, library: Handle) -> None:
        self._library = library
        self._set: Handle | None = None
        self._registered: dict[Handle, int] = {}  # each card's types of event
        self._event = pynvml.c_nvmlEventData_t()
        self._event_pointer = ctypes.byref(self._event)

    def register(self, card: Handle) -> None:
        if self._set is None and (pointer := self._library.ask("nvmlEventSetCreate")) is not None:
            self._set = Handle(card.session, pointer)
        if not self._set or card in self._registered:
            return
        card.ask("nvmlDeviceRegisterEvents", _WANTED, *self._set.pointer)
        supported = _WANTED
        if card.error:  # one unsupported type fails them all
            supported = card.ask("nvmlDeviceGetSupportedEventTypes") or _XID
            card.ask("nvmlDeviceRegisterEvents", supported & _WANTED, *self._set.pointer)
        if not card.error:
            self._registered[card] = supported & _WANTED

    def tells_of_xids(self, card: Handle | None) -> bool:
        """Whether the driver has agreed to announce the card's XID errors."""
        return card is not None and bool(self._registered.get(card, 0) & _XID)

    def read(self, readers: Sequence[DeviceReader]) -> Iterator[Fault | Health]:
        told: list[Fault | Health] = []  # some XIDs come once for each open channel
        for _ in range(_MAX_EVENTS_PER_TICK if self._registered else 0):
            assert self._set is not None
            if not self._set.call("nvmlEventSetWait_v2", self._event_pointer, 0):
                if self._set.error == pynvml.NVML_ERROR_UNKNOWN:
                    self.close()  # the set is spoilt; the next round of health makes another
                return
            for reader in readers:
                if (news := _news(self._event, reader)) and news not in told:
                    told.append(news)
                    yield news

    def close(self) -> None:
        if self._set:
            events = self._set
            self._set = None
            self._registered.clear()
            events.ask("nvmlEventSetFree")


def _news(event: Any, reader: DeviceReader) -> Fault | Health | None:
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
    if not is_whole(reader.device) and event.gpuInstanceId != reader.gpu_instance:
        is_the_cards = event.gpuInstanceId == _NO_INSTANCE
        if not is_the_cards or blame == "application" or code == 45:  # a program's error may be a sibling's
            return None
    if code == _UNKNOWN_XID:
        return Fault(0, uuid, "xid", blame, "an XID error of unknown number")
    return Fault(0, uuid, "xid", blame, f"XID {code}: {meaning}", code)


def _address(pointer: Any) -> int | None:
    return ctypes.cast(pointer, ctypes.c_void_p).value
