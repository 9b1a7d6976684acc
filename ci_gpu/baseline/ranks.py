"""Merges what the ranks of one launch measured, so that a baseline holds each test once.

The ranks run the same tests in the same order, so they count as one process: that of the lowest rank.
"""

from collections.abc import Iterable, Mapping
from itertools import zip_longest

from ci_gpu.baseline.figures import Figures, joined
from ci_gpu.model.meters import highest, known
from ci_gpu.report.types import TestReport


def lead_workers(tests: Iterable[TestReport]) -> dict[int | None, int | None]:
    """Maps the worker of each rank to the worker of the lowest rank that ran the same test."""
    workers_by_test: dict[str, list[tuple[int, int]]] = {}
    for test in tests:
        if test.rank is not None and test.worker is not None:
            workers_by_test.setdefault(test.id, []).append((test.rank, test.worker))
    leads: dict[int | None, int | None] = {}
    for ranks_and_workers in workers_by_test.values():
        _, lowest_worker = min(ranks_and_workers)
        for _, worker in ranks_and_workers:
            leads.setdefault(worker, leads.get(lowest_worker, lowest_worker))
    return leads


def joined_ranks(by_rank: Mapping[int, Figures]) -> Figures:
    """Merges one test's figures on each rank. A size is the heaviest rank's, and the time the slowest's."""
    ranks = tuple(sorted(by_rank))
    parts = [by_rank[rank] for rank in ranks]
    lead = parts[0]
    own_bytes = tuple(known(part.memory_own_bytes for part in parts))
    # Ranks run at the same time, so their memory adds up on a device that they share.
    held_by_device = zip_longest(*known(part.held_bytes for part in parts), fillvalue=0)
    return joined(parts)._replace(
        duration_s=highest(*(part.duration_s for part in parts)),
        held_bytes=tuple(map(sum, held_by_device)) or None,
        worker=lead.worker,
        turn=lead.turn,
        outcome=next((part.outcome for part in parts if part.outcome != "passed"), "passed"),
        ranks=ranks,
        own_bytes_by_rank=own_bytes if len(own_bytes) == len(ranks) else None,
    )
