"""Decides from the settings and the machine which vendors get a probe, and with which sources."""

from collections.abc import Mapping

from ci_gpu.devices.common.pci_bus import vendors_without_cards
from ci_gpu.devices.vendors import VENDORS, known_sources
from ci_gpu.model.errors import Warn
from ci_gpu.sampler.protocol import OwnershipHints, ProbePlan
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.clock import Clock


def plan_probes(
    settings: Settings, environ: Mapping[str, str], hints: OwnershipHints, clock: Clock, warn: Warn
) -> list[ProbePlan]:
    """Returns a plan for each vendor that the settings name, or else for each that seems to be present."""
    sources_by_vendor = _sources_by_vendor(settings, environ, warn)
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


def _sources_by_vendor(
    settings: Settings, environ: Mapping[str, str], warn: Warn
) -> dict[str, tuple[str, ...]]:
    named_sources = known_sources(settings.sources, warn)
    sources_by_vendor = {}
    for vendor in VENDORS:
        if named_sources:
            sources = tuple(source for source in vendor.sources if source in named_sources)
        elif vendor.is_present(environ, settings.sysroot):
            sources = vendor.sources_on(settings.sysroot)
        else:
            continue
        if sources:
            sources_by_vendor[vendor.name] = sources
    return sources_by_vendor


def _vendors_without_cards(vendors: set[str], sysroot: str) -> set[str]:
    """Returns the vendors that have no card on the PCI bus, or an empty set if that applies to all.

    These vendors still get a probe, because not every device is on the PCI bus.
    """
    if len(vendors) <= 1:
        return set()
    without_cards = vendors & vendors_without_cards(sysroot)
    return set() if without_cards == vendors else without_cards
