"""Finds how much memory it took to load what a test may have been using, such as a cached model.

A test that found a model in a cache loads it itself once the first user is in another group. Nothing shows
which models a test used, so it needs room for loading each that its process had kept by then.
"""

from collections.abc import Mapping, Sequence

from ci_gpu.baseline.expectations import Expectation
from ci_gpu.baseline.history import Shard, builds
from ci_gpu.inprocess.ids import stable_key
from ci_gpu.packing.plan.kept import in_order
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES


def loading_peaks_bytes(tests: Mapping[str, Expectation], history: Sequence[Shard]) -> dict[str, int]:
    """Says for each test the most that was held by an earlier test whose kept memory it may have used."""
    peaks_bytes: dict[str, int] = {}
    for build in builds(history):  # a later build's figure stands
        for shard in build:
            peaks_bytes |= _peaks_in_shard(tests, shard)
    return peaks_bytes


def _peaks_in_shard(tests: Mapping[str, Expectation], shard: Shard) -> dict[str, int]:
    peaks_bytes = {}
    by_worker_bytes: dict[int | None, int] = {}
    for name, figures in in_order(shard):
        key = stable_key(name)
        earlier_bytes = by_worker_bytes.get(figures.worker, 0)
        if key in tests and figures.held_basis == tests[key].held_basis:
            # With an exact need, nothing of other tests was live.
            peaks_bytes[key] = 0 if figures.need_basis == "exact" else earlier_bytes
        if figures.held_bytes is None or figures.memory_kept_bytes is None:
            continue
        if figures.memory_kept_bytes > EXACT_WITHIN_BYTES:  # less is a library's workspace
            by_worker_bytes[figures.worker] = max(earlier_bytes, *figures.held_bytes)
    return peaks_bytes
