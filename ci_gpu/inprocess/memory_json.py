"""Encodes a test's memory as fields of `ci_gpu.model.records.Mark`: JSON members, each after a comma."""

from __future__ import annotations

import sys

from .counter_row import CounterRow
from .counters import CounterTracker
from .frameworks import CACHING_MODULES
from .real import encode_json, encode_text


def memory_members(counters: CounterTracker, *, has_run_subprocess: bool) -> str:
    """Returns the members for the `test_end` message of the test that has just been measured."""
    if not counters.rows:
        return _members_without_rows(counters, has_run_subprocess=has_run_subprocess)
    rows = ",".join(map(encode_row, counters.rows.values()))
    members = f',"counters":[{rows}],"has_cache":true'
    if counters.framework_peak_bytes:
        members += f',"framework_peak_bytes":{counters.framework_peak_bytes}'
    return members


def encode_row(row: CounterRow) -> str:
    """Returns a row as a JSON list.

    This is a fast path, for each test. It saves setting up `json`'s encoder anew for one row.
    """
    tensors = encode_json(row.kept_tensors) if row.kept_tensors else "[]"
    is_used = "true" if row.is_used else "false"
    figures = (
        f"{row.start_bytes},{row.end_bytes},{row.least_peak_bytes},{row.most_peak_bytes},"
        f"{row.least_reserved_bytes},{row.most_reserved_bytes},{row.end_reserved_bytes},{is_used},"
        f"{row.inherited_bytes},{row.set_up_bytes},{row.own_bytes},{row.kept_bytes},"
        f"{row.alone_peak_bytes},{row.set_up_reserved_bytes},{tensors},{row.released_bytes}"
    )
    device = f'"{row.framework}",{encode_text(row.uuid)},"{row.pci_address}"'
    return f"[{device},{figures.replace('None', 'null')}]"


def _members_without_rows(counters: CounterTracker, *, has_run_subprocess: bool) -> str:
    members = ""
    if not sys.modules.keys().isdisjoint(CACHING_MODULES):
        members += ',"has_cache":true'
    # A subprocess may have used PyTorch unseen. Under pytest-forked, the test itself runs in one.
    if not has_run_subprocess and counters.sees_all_torch_allocations:
        members += ',"left_torch_idle":true'
    return members
