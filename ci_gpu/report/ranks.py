"""Presents a test that ran on several ranks as one test, although each rank has its own `TestReport`."""


def on_rank(rank: int | None) -> str:
    """Names a rank after a test's name, as " on rank 2". It is empty if there is none."""
    return "" if rank is None else f" on rank {rank}"
