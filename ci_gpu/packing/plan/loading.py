"""Finds the peak memory needed to load the cached data, such as a model, that a test may have used.

A test that found a model in a cache must load the model itself if the test that first loaded it moves to
another group. There is no record of which models a test used, so the test needs room to load any model that
its process had cached by then.
"""

from collections.abc import Mapping, Sequence

from ci_gpu.baseline.expectations import Expectation
from ci_gpu.baseline.history import Shard, builds
from ci_gpu.inprocess.ids import stable_key
from ci_gpu.packing.plan.kept import tests_in_run_order
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES


def loading_peaks_bytes(tests: Mapping[str, Expectation], history: Sequence[Shard]) -> dict[str, int]:
    """Returns, for each test, the highest held memory of any earlier test whose kept memory it may use."""
    peaks_bytes: dict[str, int] = {}
    for build in builds(history):  # The newest build's value wins.
        for shard in build:
            peaks_bytes |= _peaks_in_shard(tests, shard)
    return peaks_bytes


def _peaks_in_shard(tests: Mapping[str, Expectation], shard: Shard) -> dict[str, int]:
    peaks_bytes = {}
    by_worker_bytes: dict[int | None, int] = {}
    for name, figures in tests_in_run_order(shard):
        key = stable_key(name)
        earlier_bytes = by_worker_bytes.get(figures.worker, 0)
        if key in tests and figures.held_basis == tests[key].held_basis:
            # An exact need means that no memory of other tests was live, so there is nothing to load.
            peaks_bytes[key] = 0 if figures.need_basis == "exact" else earlier_bytes
        if figures.held_bytes is None or figures.memory_kept_bytes is None:
            continue
        # Smaller amounts are a library's workspace, not a model.
        if figures.memory_kept_bytes > EXACT_WITHIN_BYTES:
            by_worker_bytes[figures.worker] = max(earlier_bytes, *figures.held_bytes)
    return peaks_bytes
