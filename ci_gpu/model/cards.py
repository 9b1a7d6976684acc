"""Common NVIDIA cards and MIG slices with their usable memory, which is less than the nominal size.

The sizes come from output that owners of the cards have published.
"""

import re
from typing import NamedTuple

from ci_gpu.model.units import GIB


class Size(NamedTuple):
    """A card or slice that a job could move to."""

    label: str
    usable_bytes: int
    slice_of: str | None = None  # for a MIG slice, the model of its card; None for a whole card

    def is_slice_of(self, device_name: str) -> bool:
        """Whether this size is a MIG slice of the named card.

        Only whole words match, so a GH200 is not an H200. An H100 NVL never matches, because its slices
        differ from those of other H100s.
        """
        words = set(re.split(r"[ -]", device_name))
        if self.slice_of is None or {"H100", "NVL"} <= words:
            return False
        return set(self.slice_of.split()) <= words


def _slices(card: str, usable_gib: dict[str, float]) -> list[Size]:
    return [Size(f"{card} MIG {profile}", int(gib * GIB), card) for profile, gib in usable_gib.items()]


# Each card's total memory minus the driver's reservation, as CUDA reports it, rounded down.
_CARDS_GIB = {"T4": 14.5, "L4": 21.9, "A100 40GB": 39.2, "L40S": 44.3, "H100 80GB": 79.0, "H200": 139.5}

# The size of a slice varies with the driver, so each is just below the smallest value that `nvidia-smi mig
# -lgip` lists.
NVIDIA_SIZES = (
    *(Size(label, int(gib * GIB)) for label, gib in _CARDS_GIB.items()),
    *_slices("A100 40GB", {"1g.5gb": 4.7, "2g.10gb": 9.4, "3g.20gb": 19.4}),
    *_slices("A100 80GB", {"1g.10gb": 9.4, "2g.20gb": 19.4, "3g.40gb": 39.2}),
    *_slices("H100", {"1g.10gb": 9.4, "1g.20gb": 19.4, "3g.40gb": 39.2}),
    *_slices("H200", {"1g.18gb": 15.9, "1g.35gb": 32.2, "3g.71gb": 69.4}),
)
