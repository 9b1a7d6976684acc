"""The driver's own utilization samples. One poll may cover as little as a sixth of a second."""

import ctypes
import math
import struct

import pynvml

from ci_gpu.devices.nvidia.nvml.handle import Handle
from ci_gpu.devices.source import MetricValues

_FUNCTION = "nvmlDeviceGetSamples"
_KIND = "sample ring"
_UTILIZATION = pynvml.NVML_GPU_UTILIZATION_SAMPLES
_SAMPLE = struct.Struct("QI4x")  # its time stamp and its value
_SLOTS = 256  # it has 72
_HISTORY_S = 12
_SECONDS_FOR_EACH_GPU = 0.45  # with one or two, which take up to half of the lock budget outside tests
_SECONDS_IN_TURNS = 7.5  # well within the history, so no peak is lost


class SampleRing:
    """Reading it locks every GPU, so with more than two they take turns."""

    def __init__(self, card: Handle, rings: list["SampleRing"]) -> None:
        self._card = card
        self._period_s = 0.0
        rings.append(self)
        for ring in rings:
            ring._period_s = len(rings) * _SECONDS_FOR_EACH_GPU if len(rings) <= 2 else _SECONDS_IN_TURNS
        self._read_s = -math.inf
        self._cursor = 0  # opaque: drivers disagree on its clock
        self._samples, self._count = ctypes.create_string_buffer(_SAMPLE.size * _SLOTS), (ctypes.c_uint * 1)()
        self._value_type = (ctypes.c_uint * 1)()

    def read(self, metrics: MetricValues) -> None:
        """The peak of the new samples, and their mean if they are those of this tick alone."""
        age_s = self._card.now_s() - self._read_s
        if age_s < self._period_s or (polled := metrics["utilization"]) is None:
            return
        host = self._card.session.host
        if self._card.is_refused(_FUNCTION, _UTILIZATION) or not host.lock_budget.has_spare(_KIND):
            return
        percents = self._new_percents()
        if percents and age_s <= max(_HISTORY_S, 2 * host.interval_s):  # else from before the job, or a gap
            metrics["utilization_peak"] = max(polled, *percents)
            if age_s <= 1.5 * host.interval_s:
                metrics["utilization"] = round(sum(percents) / len(percents), 2) or polled

    def _new_percents(self) -> list[int]:
        card = self._card
        since = self._cursor
        self._count[0] = _SLOTS
        arguments = (_UTILIZATION, ctypes.c_ulonglong(since), self._value_type, self._count, self._samples)
        card.session.host.lock_budget.spend(_KIND, 1, card.call, _FUNCTION, *arguments)
        if card.error in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_FOUND):  # the latter means empty
            self._read_s = card.now_s()
        percents = []
        for stamp, percent in (
            () if card.error else _SAMPLE.iter_unpack(self._samples.raw[: self._count[0] * _SAMPLE.size])
        ):
            if stamp > since and percent <= 100:
                percents.append(percent)
                if stamp > self._cursor:
                    self._cursor = stamp
        return percents
