"""Reads the driver's own history of utilization, since one poll may cover only a sixth of a second."""

import ctypes
import math
import struct

import pynvml

from ci_gpu.devices.nvidia.nvml.handle import Handle
from ci_gpu.devices.source import MetricValues

_FUNCTION = "nvmlDeviceGetSamples"
_KIND = "sample ring"  # the label of these calls in the lock budget
_UTILIZATION = pynvml.NVML_GPU_UTILIZATION_SAMPLES
_SAMPLE = struct.Struct("QI4x")  # its time stamp and its value
_SLOTS = 256  # more than enough: the driver's ring holds 72 samples
_HISTORY_S = 12  # how far back the ring reaches
# The read period per GPU with one or two GPUs. This uses up to half of the lock budget outside tests.
_PERIOD_PER_GPU_S = 0.45
# The read period with more GPUs. It is well within the history, so no peak is lost.
_PERIOD_WITH_MANY_GPUS_S = 7.5


class SampleRing:
    """Reads one GPU's ring buffer of utilization samples.

    A read locks every GPU, so each ring is read less often if there are more than two. `rings` is the shared
    list of the job's rings, and the new ring adds itself to that list.
    """

    def __init__(self, card: Handle, rings: list["SampleRing"]) -> None:
        self._card = card
        self._period_s = 0.0
        rings.append(self)
        for ring in rings:
            ring._period_s = len(rings) * _PERIOD_PER_GPU_S if len(rings) <= 2 else _PERIOD_WITH_MANY_GPUS_S
        self._read_s = -math.inf
        self._cursor = 0  # the newest timestamp seen; its clock differs between drivers
        self._samples = ctypes.create_string_buffer(_SAMPLE.size * _SLOTS)
        self._count = (ctypes.c_uint * 1)()
        self._value_type = (ctypes.c_uint * 1)()

    def read(self, metrics: MetricValues) -> None:
        """Adds the peak of the new samples to `metrics`.

        If the samples cover only this tick, their mean also replaces the polled utilization.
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
            return  # the samples predate the job or span a gap
        if not percents:
            return
        metrics["utilization_peak"] = max(polled, *percents)
        if age_s <= 1.5 * host.interval_s:
            mean = round(sum(percents) / len(percents), 2)
            if mean > 0:  # if the mean is 0, keep the poll, which may have seen work the samples missed
                metrics["utilization"] = mean

    def _new_percents(self) -> list[int]:
        """Fetches the samples that are newer than the cursor, and moves the cursor past them."""
        card = self._card
        since = self._cursor
        self._count[0] = _SLOTS
        arguments = (_UTILIZATION, ctypes.c_ulonglong(since), self._value_type, self._count, self._samples)
        card.session.host.lock_budget.spend(_KIND, 1, card.call, _FUNCTION, *arguments)
        if card.error in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_FOUND):  # NOT_FOUND means no new samples
            self._read_s = card.now_s()
        if card.error:
            return []
        samples = memoryview(self._samples)[: self._count[0] * _SAMPLE.size].cast("B")
        stamps = samples.cast("Q")[::2].tolist()
        percents = samples.cast("I")[2::4].tolist()
        if stamps and min(stamps) > since and max(percents) <= 100:  # the usual case, which saves the loop
            self._cursor = max(stamps)
            return percents
        percents = []
        for stamp, percent in _SAMPLE.iter_unpack(samples):
            if stamp > since and percent <= 100:
                percents.append(percent)
                self._cursor = max(self._cursor, stamp)
        return percents
