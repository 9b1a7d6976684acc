"""Which probes the settings call for, and how to say why one gave nothing."""

from collections.abc import Mapping

from ci_gpu.devices.pci_bus import vendors_without_cards
from ci_gpu.devices.vendors import VENDORS, known_sources
from ci_gpu.model.errors import Warn
from ci_gpu.sampler.protocol import JobSigns, Opened, ProbePlan
from ci_gpu.sampler.supervisor.probe_process import Failure
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.clock import Clock

NO_DRIVER = "no accelerator driver or tool was found"


def plan_probes(
    settings: Settings, environ: Mapping[str, str], signs: JobSigns, clock: Clock, warn: Warn
) -> list[ProbePlan]:
    named = known_sources(settings.sources, warn)
    plans = []
    for vendor in VENDORS:
        sources = (
            tuple(s for s in vendor.sources if s in named) if named else vendor.sources_on(settings.sysroot)
        )
        if sources and (named or vendor.is_present(environ, settings.sysroot)):
            plans.append(
                ProbePlan(
                    vendor=vendor.name,
                    sources=sources,
                    sysroot=settings.sysroot,
                    interval_s=settings.interval_s,
                    named_devices=settings.devices,
                    ignore_masks=settings.all_devices,
                    signs=signs,
                    clock=clock,
                )
            )
    # Each is tried all the same, since a device need not be on the bus.
    without = vendors_without_cards(settings.sysroot) if len(plans) > 1 else set()
    if without.issuperset(plan.vendor for plan in plans):
        without = set()
    return [
        plan._replace(is_only_vendor=len(plans) == 1, has_no_card=plan.vendor in without) for plan in plans
    ]


def is_final(opened: Opened) -> bool:
    """Whether a probe that found no device for the job would find the same again."""
    return opened.source is not None or all(attempt.absent for attempt in opened.attempts)


def explain_no_devices(vendor: str, opened: Opened) -> str:
    if opened.source:
        return f"{opened.narrowed_by or 'the mask'} leaves the job no {vendor} device"
    errors = [attempt for attempt in opened.attempts if not attempt.absent]
    return "; ".join(f"{attempt.source}: {attempt.problem}" for attempt in errors or opened.attempts)


def explain_failure(vendor: str, failure: Failure) -> str:
    outcome = f"device {failure.key} is set aside and tried again apart" if failure.key else "trying again"
    return f"{failure.source or vendor}: {failure.problem}; {outcome}"
