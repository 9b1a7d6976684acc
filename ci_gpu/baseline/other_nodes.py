"""Looks up, in a baseline, the nodes on which a job has passed. That shows what only this node lacks."""

import contextlib

from ci_gpu.baseline.history import Shard
from ci_gpu.baseline.identity import job_key
from ci_gpu.baseline.storage.file import read_baseline
from ci_gpu.model.errors import UserError
from ci_gpu.model.meters import known
from ci_gpu.report.types import Report


def has_passed_on_a_gpu(report: Report, baseline_path: str | None) -> bool:
    """Whether the report's job has passed on a node with a GPU."""
    return any(shard.device_count for shard in _passed_runs(report, baseline_path))


def newest_passing_cuda(report: Report, baseline_path: str | None) -> int | None:
    """The highest CUDA version of the drivers with which the job has passed. None if that is unknown."""
    shards = _passed_runs(report, baseline_path)
    return max(known(shard.driver_cuda_version for shard in shards), default=None)


def _passed_runs(report: Report, baseline_path: str | None) -> list[Shard]:
    """The job's history on every kind of device. It is empty if the baseline is missing or damaged."""
    if baseline_path is None:
        return []

    with contextlib.suppress(UserError):
        baseline = read_baseline(baseline_path)
        keys = [(key, devices) for key, devices in baseline.history_keys() if key == job_key(report)]
        if not report.simulated:
            keys = [(key, devices) for key, devices in keys if not devices.startswith("simulated ")]
        return [shard for key, devices in keys for shard in baseline.shards(key, devices)]
    return []
