"""Makes the plan of each vendor's probe from the settings and the machine."""

from collections.abc import Mapping

from ci_gpu.devices.common.pci_bus import vendors_without_cards
from ci_gpu.devices.vendors import known_sources
from ci_gpu.model.errors import Warn
from ci_gpu.sampler.protocol import OwnershipHints, ProbePlan
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.clock import Clock


def plan_probes(
    settings: Settings,
    sources_by_vendor: Mapping[str, tuple[str, ...]],
    hints: OwnershipHints,
    clock: Clock,
    warn: Warn,
) -> list[ProbePlan]:
    """Returns a plan for each vendor that `find_sources` has given, and warns of an unknown source's name."""
    known_sources(settings.sources, warn)
    without_cards = _vendors_without_cards(set(sources_by_vendor), settings.sysroot)
    return [
        ProbePlan(
            vendor=vendor,
            sources=sources,
            sysroot=settings.sysroot,
            interval_s=settings.interval_s,
            named_devices=settings.devices,
            ignore_masks=settings.all_devices,
            hints=hints,
            clock=clock,
            is_only_vendor=len(sources_by_vendor) == 1,
            has_no_card=vendor in without_cards,
        )
        for vendor, sources in sources_by_vendor.items()
    ]


def _vendors_without_cards(vendors: set[str], sysroot: str) -> set[str]:
    """Returns the vendors that have no card on the PCI bus, or an empty set if that applies to all.

    These vendors still get a probe, because not every device is on the PCI bus.
    """
    if len(vendors) <= 1:
        return set()
    without_cards = vendors & vendors_without_cards(sysroot)
    return set() if without_cards == vendors else without_cards
