"""Why the devices were idle for most of the job."""

from ci_gpu.analysis.findings.evidence import Evidence, Found, shows_use, uuids_of
from ci_gpu.model.units import format_duration_ns, format_size
from ci_gpu.report.costs import cost_of
from ci_gpu.report.coverage import is_known
from ci_gpu.report.names import cores, quoted
from ci_gpu.report.types import DeviceReport, IdleStretch, Report, Stretch
from ci_gpu.settings import thresholds

_EXPLAINED_SHARE = 0.5  # of the idle time; the rest is that of devices which are idle beside a busy one
_CAUSES = {
    "cpu": ("work on the CPU", "move this step to a machine without a GPU"),
    "disk": ("the disk", "keep these files on a faster disk, or prepare them on a machine without a GPU"),
    "network": ("the network", "keep downloads in a cache on the node or in the image"),
    "waiting": ("waiting", "look for a sleep, a lock or a slow service"),
}


def mostly_idle(evidence: Evidence) -> Found:
    judged = [d for d in evidence.devices if is_known(d, "utilization")]
    if not judged or max(d.since_first_sample_ns for d in judged) < thresholds.MOSTLY_IDLE_AFTER_NS:
        return
    idle_ns = sum(d.idle_ns for d in judged)
    share = idle_ns / sum(d.utilization_known_ns for d in judged)
    if share < thresholds.MOSTLY_IDLE_SHARE:
        return
    message = f"{evidence.name(*uuids_of(judged))} sat idle for {share:.0%} of the measured time"
    prices = evidence.settings.prices
    if prices and (cost := cost_of([(d, d.idle_ns) for d in judged], prices)) is not None:
        message += f", which cost {cost:,.2f}" + (
            "" if prices.by_model else f" at {prices.other:g} per device-hour"
        )
    yield (
        message + (_largest_cause(evidence, idle_ns) or _without_cause(evidence.report, judged)),
        uuids_of(judged),
    )


def _largest_cause(evidence: Evidence, idle_ns: int) -> str | None:
    report = evidence.report
    prices = evidence.settings.prices
    causes_ns = report.idle_causes_ns or {}
    devices = len(report.devices)
    cause = max(causes_ns, key=causes_ns.__getitem__, default="unknown")
    longest = next((stretch for stretch in report.idle_stretches if stretch.cause == cause), None)
    if not longest or cause not in _CAUSES or sum(causes_ns.values()) * devices < idle_ns * _EXPLAINED_SHARE:
        return None
    (noun, remedy) = _CAUSES[cause]
    device_time_ns = causes_ns[cause] * devices
    costs = [format_duration_ns(causes_ns[cause])]
    costs += [f"{format_duration_ns(device_time_ns)} of GPU time"] if devices > 1 else []
    cost = cost_of([(device, causes_ns[cause]) for device in report.devices], prices)
    costs += [] if cost is None else [f"costing {cost:,.2f}"]
    places = (("test", longest.test), ("phase", longest.phase))
    where = " of ".join(f"{kind} {quoted(name)}" for kind, name in places if name)
    return (
        f". The largest cause is {noun} ({', '.join(costs)}): "
        f"idle for {format_duration_ns(longest.duration_ns)} "
        f"{f'in {where}' if where else f'from {format_duration_ns(longest.start_ns)}'}, "
        f"while {_doing(longest)}. {remedy[0].upper()}{remedy[1:]}."
    )


def _doing(stretch: IdleStretch) -> str:
    who = quoted(stretch.process) if stretch.process else "the job"
    if stretch.cause == "cpu":
        return f"{who} used {cores(stretch.cpu_cores) if stretch.process else 'the CPU'}"
    if stretch.cause == "waiting":
        return "the job used next to no CPU, disk or network"
    way = "from or to disk" if stretch.cause == "disk" else "over the network"
    busiest = f" ({who} was busiest)" if stretch.process else ""
    return f"the job moved {format_size(stretch.bytes_per_s or 0)}/s {way}{busiest}"


def _without_cause(report: Report, judged: list[DeviceReport]) -> str:
    # One that was never used has its own finding, and its stretch would say nothing of the job.
    stretches = [d.longest_idle for d in [d for d in judged if shows_use(d)] or judged if d.longest_idle]
    clause = ""
    if longest := max(stretches, key=lambda stretch: stretch.duration_ns, default=None):
        clause = f", with a longest stretch of {format_duration_ns(longest.duration_ns)}"
        clause += _main_phase(report, longest)
    unknown = ", for an unknown cause" if report.host else ""
    return f"{clause}{unknown}: move builds, downloads and CPU tests to a machine without a GPU."


def _main_phase(report: Report, stretch: Stretch) -> str:
    overlaps = [(min(p.end_ns, stretch.end_ns) - max(p.start_ns, stretch.start_ns), p) for p in report.phases]
    overlap_ns, phase = max(overlaps, key=lambda overlap: overlap[0], default=(0, None))
    if phase is None or overlap_ns <= 0:
        return ""
    return (
        f"{' in' if overlap_ns * 10 >= stretch.duration_ns * 9 else ', partly in'} phase {quoted(phase.name)}"
    )
