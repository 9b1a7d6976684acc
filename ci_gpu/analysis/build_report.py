"""The entry point of the analysis, and the only index where a Report is assembled."""

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Literal

from ci_gpu.analysis.evidence import Evidence
from ci_gpu.analysis.findings import advise_xdist, find_all
from ci_gpu.analysis.idle.periods import longest_of_each
from ci_gpu.analysis.interruptions import with_given_limit, without_collateral
from ci_gpu.analysis.observations import Observations
from ci_gpu.analysis.replay.summarizer import Summarizer
from ci_gpu.analysis.replay.tally import Tally
from ci_gpu.analysis.start_ups import start_ups
from ci_gpu.analysis.verdict import explain_failure
from ci_gpu.model.devices import is_mask
from ci_gpu.model.job import Delivery
from ci_gpu.model.meters import highest, known
from ci_gpu.model.records import RunStart
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.checkpoint import read_delivery
from ci_gpu.recording.reader import Segment
from ci_gpu.recording.runs import records, runs_in_order
from ci_gpu.report.compact_list import MOST_PLAIN_TESTS
from ci_gpu.report.coverage import sum_if_all_known
from ci_gpu.report.types import DeviceReport, JobReport, Report, RunReport
from ci_gpu.report.unknown_owners import without_doubtful_figures
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.garbage import collector_paused

if TYPE_CHECKING:
    from ci_gpu.baseline.summary import BaselineComparison


@collector_paused()
def build_report(
    segments: Sequence[Segment],
    settings: Settings,
    *,
    timelines: bool = True,
    series: bool = False,
    compare: Callable[[Report], "BaselineComparison"] | None = None,
    exit_status: int | None = None,
) -> Report:
    """Builds the Report of a recording: totals, verdict, findings, and changes against the baseline.

    It uses the settings in the group `findings`. If `compare` is given, it is called instead of reading the
    baseline file. If `exit_status` is given, only the last run is judged, as if it had ended with that
    status, even if its sampler is still running. Raises UserError, but never because of the baseline.
    """
    runs = runs_in_order(segments)
    # Check this before the replay, so that a run that ends during the replay is not reported as killed.
    live_indexes = {index for index, (_, segment) in enumerate(runs) if segment.is_being_written()}
    tally = _replay(runs, settings, timelines=timelines, series=series)
    report = report_of_totals(tally, live_indexes)._replace(
        delivery=_total_delivery([read_delivery(segment) for _, segment in runs]),
        damaged_lines=sum(segment.damaged_lines for segment in segments),
        is_cut_at_limit=any(segment.cut_at_limit for segment in segments),
    )
    if exit_status is not None:
        report = report._replace(
            runs=tuple(run._replace(exit_status=exit_status) for run in report.runs[-1:])
        )
    if settings.time_limit_s:
        report = report._replace(
            runs=tuple(with_given_limit(run, settings.time_limit_s) for run in report.runs)
        )
    evidence = _judge(Evidence(report, settings, _observations(tally)))
    report = evidence.report
    advice = advise_xdist(evidence)
    if advice:
        report = report._replace(xdist_workers=advice.workers, xdist_advice=advice.sentence)
    if report.is_packed:
        from ci_gpu.packing.outside.savings import packing_report

        report = report._replace(packing=packing_report(report, settings.baseline))
    if settings.baseline and report.devices:
        from ci_gpu.baseline.summary import against_file, with_changes

        against = compare(report) if compare else against_file([report], settings.baseline)
        report = with_changes(report, against, settings)
    return report


def conclude(tally: Tally, settings: Settings, *, may_name_neighbours: bool = True) -> Report:
    """Builds the Report of finished runs, with its verdict and findings, from a Summarizer's totals.

    If `may_name_neighbours` is false, messages give only the number and total size of processes that may not
    belong to the job.
    """
    report = report_of_totals(tally)
    evidence = Evidence(report, settings, _observations(tally), may_name_neighbours)
    return _judge(evidence).report


def report_of_totals(tally: Tally, live_indexes: Collection[int] = ()) -> Report:
    """Builds a Report of the measurements alone, with no verdict or findings.

    `live_indexes` holds the indexes of the runs that are still being recorded.
    """
    runs = tuple(tally.runs.reports)
    duration_ns = tally.runs.duration_ns
    devices = tally.devices.reports(duration_ns)
    gaps = tally.gaps.reports(devices)
    tests = tally.tests.reports.copy()
    tests.sort(attrgetter("start_ns"))
    utilization = tally.devices.utilization
    unended_indexes = {index for index, run in enumerate(runs) if run.end_reason is None}
    report = Report(
        simulated=tally.runs.is_simulated or any(device.source == "simulated" for device in devices),
        state=_state(unended_indexes, live_indexes),
        has_killed_run=bool(unended_indexes.difference(live_indexes)),
        has_failed_command=tally.has_failed_command,
        duration_ns=duration_ns,
        exit_status=_exit_status(runs),
        job=runs[0].job if runs else JobReport(),
        runs=runs,
        warnings=tuple(tally.warnings),
        devices=devices,
        narrowed_by=tally.devices.narrowed_by,
        left_out_devices=tally.devices.left_out_devices(),
        devices_outside_mask=tally.devices.devices_outside_mask(),
        has_unwatched_mask=_has_unwatched_mask(tally),
        samples=utilization.samples,
        utilization_mean=utilization.mean,
        utilization_max=utilization.max,
        memory_peak_bytes=highest(*(device.memory_peak_bytes for device in devices)),
        energy_j=_total_energy_j(devices),
        gaps=gaps,
        gaps_left_out=tally.gaps.count - len(gaps),
        faults=tuple(tally.faults.kept),
        faults_left_out=tally.faults.count - len(tally.faults.kept),
        host=tally.host.report(),
        phases=tuple(tally.phases),
        tests=tests,
        unfinished_tests=tuple(dict.fromkeys(test.id for test in tests if not test.finished)),
        fixtures=tuple(tally.tests.fixtures.values()),
        start_ups=start_ups(tests, tally.python_processes) if tally.tests.keeps_all else (),
        leaks=tuple(tally.tests.leaks),
        kept_tensors=tuple(tally.tests.kept_tensors),
        is_packed=tally.tests.is_packed,
        workers_starts_ns=tuple(tally.tests.workers_starts_ns),
        was_refused_memory=any(failure.error.failure == "out_of_memory" for failure in tally.tests.failures),
    )
    # Each run knows only its own devices, so if runs overlap we cannot know when all devices were idle.
    if tally.runs.have_overlap:
        report = report._replace(idle_periods=longest_of_each(devices))
    elif utilization.mean is not None:
        report = tally.idle.added_to(report)
    return without_doubtful_figures(tally.stalls.added_to(report))


def _replay(
    runs: Sequence[tuple[RunStart, Segment]], settings: Settings, *, timelines: bool, series: bool
) -> Tally:
    """Replays the records of all runs, and returns their totals."""
    stall_after_ns = round(settings.stall_after_s * NS_PER_S) if settings.stall_after_s else None

    def sum_up(left_out: Mapping[str, frozenset[str]]) -> Tally:
        summarizer = Summarizer(
            timelines=timelines,
            series=series,
            plain_tests=MOST_PLAIN_TESTS,
            stall_after_ns=stall_after_ns,
            left_out=left_out,
        )
        for run, segment in runs:
            summarizer.add_run(run, records(segment))
        return summarizer.finish()

    tally = sum_up(left_out={})
    # A device may prove to be a neighbour's only at the end, and its figures cannot be subtracted from the
    # totals. In that case, replay again without the device.
    neighbours_uuids = tally.devices.neighbours_uuids()
    if not neighbours_uuids:
        return tally
    del tally  # free it first, since it may hold every sample
    return sum_up(neighbours_uuids)


def _observations(tally: Tally) -> Observations:
    """Gathers the evidence that is not part of the Report."""
    return Observations(
        devices=tally.devices.observations(),
        host=tally.host.observations(),
        failures=tuple(sorted(tally.tests.failures, key=attrgetter("error.time_ns"))),
        lacks_wanted_tests=tally.wants_tests and not tally.has_seen_test,
        skipped_tests=tally.tests.skipped_count,
        unmeasured_tests=tally.tests.unmeasured_count,
        sessions=tuple(tally.progress.sessions.values()),
        timed_out_tests=tuple(tally.progress.timed_out_tests),
        python_processes=tally.python_processes,
    )


def _judge(evidence: Evidence) -> Evidence:
    """Adds the verdict to the evidence's report, and then the findings, some of which depend on it."""
    report = evidence.report._replace(verdict=explain_failure(evidence))
    findings = find_all(evidence._replace(report=report))
    ignored_codes = _ignored_codes(report, evidence.settings)
    report = report._replace(
        findings=tuple(finding for finding in findings if finding.code not in ignored_codes),
        ignored_findings=tuple(finding for finding in findings if finding.code in ignored_codes),
    )
    return evidence._replace(report=report)


def _ignored_codes(report: Report, settings: Settings) -> Collection[str]:
    """The codes of the findings to hide. The `ignore` setting overrides the codes recorded with the runs."""
    if settings.ignore:
        return settings.ignore
    return {code for run in report.runs for code in run.ignored_findings}


def _has_unwatched_mask(tally: Tally) -> bool:
    """Only the job's descendants are watched outside its mask, and Bazel's server starts its tests."""
    if tally.devices.has_unwatched_mask:
        return True
    return is_mask(tally.devices.narrowed_by) and any(test.runner == "bazel" for test in tally.tests.reports)


def _state(unended_indexes: set[int], live_indexes: Collection[int]) -> Literal["ended", "running", "killed"]:
    if not unended_indexes:
        return "ended"
    return "killed" if unended_indexes.isdisjoint(live_indexes) else "running"


def _exit_status(runs: Sequence[RunReport]) -> int | None:
    """The status of the first run that failed, or else that of the last run."""
    for run in without_collateral(runs):
        if run.exit_status:
            return run.exit_status
    return runs[-1].exit_status if runs else None


def _total_energy_j(devices: Sequence[DeviceReport]) -> float | None:
    """The total energy of all devices, or None if any is unknown. Devices on one board count once."""
    by_board = {(device.host, device.memory_pool or device.uuid): device.energy_j for device in devices}
    return sum_if_all_known(by_board.values())


def _total_delivery(deliveries: Sequence[Delivery]) -> Delivery:
    errors = [delivery.last_error for delivery in deliveries if delivery.last_error]
    total = Delivery(
        sent=sum(delivery.sent for delivery in deliveries),
        unsent=sum(delivery.unsent for delivery in deliveries),
        rejected_spans=sum(delivery.rejected_spans for delivery in deliveries),
        last_error=errors[-1] if errors else None,
    )
    metrics_sent = known(delivery.metrics_sent for delivery in deliveries)
    if not metrics_sent:  # no run was asked to send metrics
        return total
    metrics_unsent = known(delivery.metrics_unsent for delivery in deliveries)
    return total._replace(metrics_sent=sum(metrics_sent), metrics_unsent=sum(metrics_unsent))
