"""Pauses Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Saves the collector's passes over work that makes very many objects, and hardly any cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def collect_after_imports() -> None:
    """Turns the collector on again, if it was turned off for imports, and has it skip all that they made.

    Imports leave next to no garbage, and the passes over their objects would be a tenth of a command's start.
    """
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """Saves the collector's passes over the block's imports, then and for the rest of the process."""
    gc.disable()
    try:
        yield
    finally:
        collect_after_imports()
