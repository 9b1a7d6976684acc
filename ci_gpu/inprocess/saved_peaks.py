"""Keeps the peaks of PyTorch's statistics that ci-gpu resets, so that the job can still be shown them."""

from __future__ import annotations

from typing import Any, Dict

Stats = Dict[Any, Any]  # a framework's statistics of one device, which PyTorch nests


class SavedPeaks:
    """The highest peak of each statistic of one device, over all the readings that were saved."""

    def __init__(self) -> None:
        # Most statistics have a figure for each pool. Their peaks are in one flat list, which is the fast
        # path for each test: it takes a third of the time of a walk through the nested statistics.
        self._pooled_keys: list[tuple[str, str]] = []  # each statistic's name and pool
        self._pooled_peaks: list[int] = []
        self._other_names: list[str] = []
        self._other_peaks: Stats = {}  # nested like the statistics

    def save(self, stats: Stats) -> None:
        """Takes in the peaks of a reading."""
        if not self._pooled_keys:
            self._learn_names(stats)
        peaks = [stats[name][pool]["peak"] for name, pool in self._pooled_keys]
        if peaks != self._pooled_peaks:
            self._pooled_peaks = list(map(max, peaks, self._pooled_peaks or peaks))
        for name in self._other_names:
            _save(name, stats[name], self._other_peaks)

    def restore(self, stats: Stats) -> None:
        """Raises each peak in a reading to the saved one."""
        _restore(stats, self._other_peaks)
        for (name, pool), peak in zip(self._pooled_keys, self._pooled_peaks):
            statistic = stats.get(name, {}).get(pool)  # `torch.accelerator` may lack some
            if statistic:
                statistic["peak"] = max(statistic["peak"], peak)

    def _learn_names(self, stats: Stats) -> None:
        for name, statistic in stats.items():
            if type(statistic) is not dict:
                continue
            if "all" in statistic:
                self._pooled_keys += [(name, pool) for pool in statistic]
            else:
                self._other_names.append(name)


def _save(key: object, statistic: Stats, peaks: Stats) -> None:
    """Copies a statistic's peaks into `peaks[key]`, unless that has higher values."""
    if "peak" not in statistic:
        for inner_key, inner in statistic.items():
            if type(inner) is dict:
                _save(inner_key, inner, peaks.setdefault(key, {}))
    elif statistic["peak"] > peaks.get(key, 0):
        peaks[key] = statistic["peak"]


def _restore(stats: Stats, peaks: Stats) -> None:
    """Copies each saved peak from `peaks` back into `stats`, unless `stats` has a higher value."""
    for key in stats.keys() & peaks.keys():
        if "peak" in stats[key]:
            stats[key]["peak"] = max(stats[key]["peak"], peaks[key])
        else:
            _restore(stats[key], peaks[key])
