"""NVIDIA's common cards and MIG slices, by the memory that a job can use. That is less than the name says."""

import re
from typing import NamedTuple

from ci_gpu.model.units import GIB


class Size(NamedTuple):
    """A card or slice that a job could move to."""

    label: str
    usable_bytes: int
    slice_of: str | None = None  # the card

    def is_slice_of(self, device_name: str) -> bool:
        """Whether it is a slice of that card model. A GH200 is no H200, and an H100 NVL has other slices."""
        words = set(re.split(r"[ -]", device_name))
        if self.slice_of is None or {"H100", "NVL"} <= words:
            return False
        return set(self.slice_of.split()) <= words


def _slices(card: str, usable_gib: dict[str, float]) -> list[Size]:
    return [Size(f"{card} MIG {profile}", int(gib * GIB), card) for profile, gib in usable_gib.items()]


# The total less the driver's reservation, as CUDA gives it, rounded down.
_CARDS_GIB = {"T4": 14.5, "L4": 21.9, "A100 40GB": 39.2, "L40S": 44.3, "H100 80GB": 79.0, "H200": 139.5}

# Just under the least that `nvidia-smi mig -lgip` lists, which varies with the driver.
NVIDIA_SIZES = (
    *(Size(label, int(gib * GIB)) for label, gib in _CARDS_GIB.items()),
    *_slices("A100 40GB", {"1g.5gb": 4.7, "2g.10gb": 9.4, "3g.20gb": 19.4}),
    *_slices("A100 80GB", {"1g.10gb": 9.4, "2g.20gb": 19.4, "3g.40gb": 39.2}),
    *_slices("H100", {"1g.10gb": 9.4, "1g.20gb": 19.4, "3g.40gb": 39.2}),
    *_slices("H200", {"1g.18gb": 15.9, "1g.35gb": 32.2, "3g.71gb": 69.4}),
)
