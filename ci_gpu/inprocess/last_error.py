"""Reports the exception that ends a process.

The start-up hook imports this module only when a process dies of an exception.
"""

from __future__ import annotations

import sys
from contextlib import suppress

from .calling_scripts import is_ignored_by_script, pids_under_python
from .counter_row import CounterRow, device_fields
from .failures import describe_error
from .frameworks import Frameworks
from .ranks import current_rank
from .sender import Sender
from .torch_hooks import PassiveListener, TorchHooks


def send_last_error(inbox: str, error: BaseException) -> None:
    """Sends the kind and the numbers of the exception, but never its text."""
    fields = {"rank": current_rank(), "pids_under_python": pids_under_python(), **describe_error(error)}
    if is_ignored_by_script():
        fields["is_ignored"] = True
    counters = None
    if fields["failure"] != "unrecognized":
        with suppress(Exception):
            counters = _row_now(fields.get("ordinal"))
    sender = Sender(inbox)
    sender.send("failure", name="", process=sender.identity(), seen_in="exit", counters=counters, **fields)


def _row_now(ordinal: object) -> CounterRow | None:
    """What the process holds on the device that the error names, or else on the one where it holds most."""
    if sys.modules.keys().isdisjoint(("torch", "jax")):
        return None
    frameworks = Frameworks(TorchHooks(PassiveListener()))
    allocators = frameworks.new_allocators()
    frameworks.stop_watching_imports()
    rows = []
    for allocator in allocators:
        reading = allocator.read()
        is_candidate = reading.reserved_peak_bytes > 0 if ordinal is None else ordinal == allocator.ordinal
        if is_candidate:
            row = CounterRow(
                *device_fields(allocator),
                end_bytes=reading.live_bytes,
                least_peak_bytes=reading.peak_bytes,
                most_reserved_bytes=reading.reserved_peak_bytes,
                end_reserved_bytes=reading.reserved_bytes,
                is_used=True,
            )
            rows.append(row)
    return max(rows, key=lambda row: row.end_bytes, default=None)
