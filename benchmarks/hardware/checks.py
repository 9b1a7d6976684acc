"""Each check gives rows of the table. One that cannot tell says `unclear`, never `pass`."""

import contextlib
import resource
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from benchmarks.hardware.rig import Rig
from benchmarks.hardware.workload import SPIKE_BYTES, WORKLOADS
from ci_gpu.model.units import MIB
from ci_gpu.recording import inbox

Verdict = Literal["pass", "FAIL", "unclear", "n/a"]
MAX_SLOWDOWN_PERCENT = 0.5
MAX_CPU_SHARE = 0.1
SHARING_PROCESSES = 4


class Row(NamedTuple):
    check: str
    verdict: Verdict
    evidence: str


class Effort(NamedTuple):
    round_s: float = 3.0
    pairs: int = 10


class _Metric(NamedTuple):
    ours: str
    scale: int  # our units in one of nvidia-smi's
    tolerance: float


_METRICS = {
    "utilization.gpu": _Metric("utilization", 1, 5),
    "memory.used": _Metric("memory_used_bytes", MIB, 1),
    "memory.free": _Metric("memory_free_bytes", MIB, 1),
    "memory.total": _Metric("memory_total_bytes", MIB, 1),
    "temperature.gpu": _Metric("temperature_c", 1, 2),
    "power.draw": _Metric("power_w", 1, 10),
    "clocks.current.sm": _Metric("clock_mhz", 1, 45),
}


def metrics_agree(rig: Rig, effort: Effort) -> Iterator[Row]:
    """Under steady load, each figure must lie near what nvidia-smi says just before and just after."""
    if rig.device.parent_uuid:
        yield Row("figures agree with nvidia-smi", "n/a", "its CSV has no rows for MIG slices")
        return
    with rig.workload() as workload, rig.sampling() as sampler:
        workload.begin("compute-bound", 3600)
        time.sleep(effort.round_s)
        (before,) = rig.smi("gpu", *_METRICS)
        reading = sampler.next_reading()[rig.device.uuid]
        (after,) = rig.smi("gpu", *_METRICS)
    for (field, metric), *cells in zip(_METRICS.items(), before, after, strict=True):
        value = getattr(reading, metric.ours)
        ours = None if value is None else value / metric.scale
        verdict = agreement(ours, [n for n in map(_number, cells) if n is not None], metric.tolerance)
        shown = "unknown" if ours is None else f"{ours:g}"
        yield Row(f"{field} agrees with nvidia-smi", verdict, f"{shown} against {' and '.join(cells)}")


def agreement(ours: float | None, theirs: Sequence[float], tolerance: float) -> Verdict:
    if ours is None or not theirs:
        return "n/a" if ours is None and not theirs else "FAIL"
    return _verdict(min(theirs) - tolerance <= ours <= max(theirs) + tolerance)


def spikes_are_caught(rig: Rig, _: Effort) -> Iterator[Row]:
    check = "a 200 ms allocation goes to the right test"
    with rig.workload() as workload, rig.sampling() as sampler:
        for name in ("calm 1", "spike 1", "calm 2", "spike 2", "calm 3"):
            workload.do("test", name, sampler.recording)
        report = sampler.report()
    peaks = {test["id"]: test["memory_peak_bytes"] for test in report["tests"]}
    evidence = ", ".join(
        f"{name}: {'unknown' if peak is None else f'{peak // MIB} MiB'}" for name, peak in peaks.items()
    )
    if report["devices"][0]["memory_used_bytes"] is None:
        yield Row(check, "n/a", "this device does not give its memory")
    elif len(peaks) < 5 or None in peaks.values():
        yield Row(check, "FAIL", evidence or "no test was recorded")
    else:
        calm_bytes = max(peak for name, peak in peaks.items() if name.startswith("calm"))
        spike_bytes = min(peak for name, peak in peaks.items() if name.startswith("spike"))
        yield Row(check, _verdict(spike_bytes - calm_bytes >= 0.95 * SPIKE_BYTES), evidence)


def takes_nothing(rig: Rig, _: Effort) -> Iterator[Row]:
    def look() -> tuple[set[str], float | None]:
        pids = {row[0] for row in rig.smi("compute-apps", "pid")}
        return pids, _number(rig.smi("gpu", "memory.used")[0][0])

    pids_before, mib_before = look()
    with rig.sampling() as sampler:
        sampler.next_reading()
        pids, mib = look()
    with rig.workload():
        sees_contexts = bool(look()[0] - pids_before)  # in many containers it lists no process at all
    if new_pids := pids - pids_before:
        yield Row("no CUDA context", "FAIL", f"{len(new_pids)} new compute processes")
    elif sees_contexts:
        yield Row("no CUDA context", "pass", "nvidia-smi lists the workload's, and none for ci-gpu")
    else:
        yield Row("no CUDA context", "unclear", "nvidia-smi does not list the workload's either")
    if mib is None or mib_before is None:
        yield Row("no device memory", "n/a", "nvidia-smi does not give it here")
    else:
        yield Row(
            "no device memory",
            _verdict(mib <= mib_before),
            f"{mib_before:g} MiB before, {mib:g} MiB with ci-gpu",
        )


def workloads_keep_their_speed(rig: Rig, effort: Effort) -> Iterator[Row]:
    """Sampled as during a test, which is when ci-gpu asks the driver most."""
    with rig.workload() as workload:

        def rates(sampled: bool) -> list[float]:
            if not sampled:
                return [workload.do(shape, effort.round_s) for shape in WORKLOADS]
            with rig.sampling() as sampler:
                inbox.send(sampler.recording, "test_start", name="workload")
                return rates(False)

        rates(False)  # warms the card up
        # The order alternates, so that a drift in temperature favours neither.
        pairs = [{on: rates(on) for on in (n % 2 == 0, n % 2 == 1)} for n in range(effort.pairs)]
    for column, shape in enumerate(WORKLOADS):
        yield slowdown(shape, [100 * (pair[False][column] / pair[True][column] - 1) for pair in pairs])


def slowdown(shape: str, percents: Sequence[float]) -> Row:
    mean = statistics.mean(percents)
    noise = 2 * statistics.stdev(percents) / len(percents) ** 0.5
    is_clear = abs(mean - MAX_SLOWDOWN_PERCENT) > noise
    return Row(
        f"{shape} work slows by under {MAX_SLOWDOWN_PERCENT}%",
        _verdict(mean < MAX_SLOWDOWN_PERCENT) if is_clear else "unclear",
        f"{mean:+.2f}% +/- {noise:.2f}% (two standard errors, {len(percents)} pairs)",
    )


def cpu_is_small(rig: Rig, effort: Effort) -> Iterator[Row]:
    seconds = max(1, round(5 * effort.round_s))
    with rig.sampling() as sampler:
        sampler.next_reading()
        start_s = sampler.cpu_s()
        time.sleep(seconds)
        ours_s = sampler.cpu_s() - start_s
    start_s = _children_cpu_s()
    for _ in range(seconds):
        rig.smi("gpu", *_METRICS)
        time.sleep(1)
    theirs_s = _children_cpu_s() - start_s
    evidence = f"{1000 * ours_s / seconds:.2f} ms a second against {1000 * theirs_s / seconds:.2f} ms"
    yield Row("under a tenth of nvidia-smi's CPU", _verdict(ours_s < MAX_CPU_SHARE * theirs_s), evidence)


def packed_tests_share_compute(rig: Rig, effort: Effort) -> Iterator[Row]:
    """No target: it shows what packing can gain for tests that keep the GPU busy."""
    with contextlib.ExitStack() as stack:
        workloads = [stack.enter_context(rig.workload()) for _ in range(SHARING_PROCESSES)]
        for shape in WORKLOADS:
            alone = workloads[0].do(shape, effort.round_s)
            for workload in workloads:
                workload.begin(shape, effort.round_s)
            gain = sum(workload.answer() for workload in workloads) / alone
            yield Row(
                f"{SHARING_PROCESSES} {shape} processes at once", "n/a", f"{gain:.2f} times the work of one"
            )


CHECKS = (
    takes_nothing,
    metrics_agree,
    spikes_are_caught,
    cpu_is_small,
    workloads_keep_their_speed,
    packed_tests_share_compute,
)


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _number(cell: str) -> float | None:
    """Not ci-gpu's own parser, which is under test."""
    try:
        return float(cell)
    except ValueError:
        return None


def _verdict(passed: bool) -> Verdict:
    return "pass" if passed else "FAIL"
