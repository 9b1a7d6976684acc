"""Reads the driver's own history of utilization. One poll may cover only a sixth of a second."""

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
    """Reads one GPU's ring buffer of utilization samples.

    A read locks every GPU, so with more than two they take turns. `rings` is the list of all of the job's
    rings, to which this one adds itself.
    """

    def __init__(self, card: Handle, rings: list["SampleRing"]) -> None:
        self._card = card
        self._period_s = 0.0
        rings.append(self)
        for ring in rings:
            ring._period_s = len(rings) * _SECONDS_FOR_EACH_GPU if len(rings) <= 2 else _SECONDS_IN_TURNS
        self._read_s = -math.inf
        self._cursor = 0  # the newest time stamp seen; drivers disagree on its clock
        self._samples = ctypes.create_string_buffer(_SAMPLE.size * _SLOTS)
        self._count = (ctypes.c_uint * 1)()
        self._value_type = (ctypes.c_uint * 1)()

    def read(self, metrics: MetricValues) -> None:
        """Adds the peak of the new samples to `metrics`.

        If they are those of this tick alone, their mean also replaces the polled utilization.
        """
        age_s = self._card.now_s() - self._read_s
        polled = metrics["utilization"]
        if age_s < self._period_s or polled is None:
            return
        host = self._card.session.host
        if self._card.is_refused(_FUNCTION, _UTILIZATION) or not host.lock_budget.has_spare(_KIND):
            return
        percents = self._new_percents()
        if age_s > max(_HISTORY_S, 2 * host.interval_s):
            return  # they are from before the job, or from a gap
        if not percents:
            return
        metrics["utilization_peak"] = max(polled, *percents)
        if age_s <= 1.5 * host.interval_s:
            mean = round(sum(percents) / len(percents), 2)
            if mean > 0:  # else the poll may have seen work that the samples missed
                metrics["utilization"] = mean

    def _new_percents(self) -> list[int]:
        """Fetches the samples that are newer than the cursor, and moves the cursor past them."""
        card = self._card
        since = self._cursor
        self._count[0] = _SLOTS
        arguments = (_UTILIZATION, ctypes.c_ulonglong(since), self._value_type, self._count, self._samples)
        card.session.host.lock_budget.spend(_KIND, 1, card.call, _FUNCTION, *arguments)
        if card.error in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_FOUND):  # the latter means empty
            self._read_s = card.now_s()
        if card.error:
            return []
        percents = []
        for stamp, percent in _SAMPLE.iter_unpack(self._samples.raw[: self._count[0] * _SAMPLE.size]):
            if stamp > since and percent <= 100:
                percents.append(percent)
                if stamp > self._cursor:
                    self._cursor = stamp
        return percents
