"""Sizes and durations are shown in the unit that suits them, also where they round up to the next."""

import pytest

from ci_gpu.model.units import GIB, KIB, MIB, format_duration, format_size


@pytest.mark.parametrize(
    ("size_bytes", "shown"),
    [(0, "0 MiB"), (1, "1 B"), (KIB, "1 KiB"), (MIB, "1 MiB"), (1023 * MIB, "1023 MiB"), (GIB, "1.0 GiB")],
)
def test_a_size(size_bytes, shown):
    assert format_size(size_bytes) == shown


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [(0, "0.0s"), (59.94, "59.9s"), (59.96, "1m00s"), (185, "3m05s"), (3599.6, "1h00m"), (90_000, "25h00m")],
)
def test_a_duration(seconds, shown):
    assert format_duration(seconds) == shown
