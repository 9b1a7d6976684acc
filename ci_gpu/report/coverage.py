"""Decides whether a recording has enough data to support a conclusion.

The findings, `check`, `compare` and `rank` share one rule: a metric is known well enough if it was read for a
minimum share of the time in which the device should have been sampled. That time starts with the job, even if
the first sample came late.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import filterfalse
from math import floor
from typing import Literal, NamedTuple

from ci_gpu.model.meters import known
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.names import device_labels
from ci_gpu.report.ranks import distinct_test_count
from ci_gpu.report.types import DeviceReport, Report, TestReport
from ci_gpu.report.unknown_owners import may_show_a_neighbour
from ci_gpu.settings.thresholds import MIN_KNOWN_SHARE

Timed = Literal["memory", "utilization", "state", "owners"]
"""A device metric whose coverage is measured in time. "state" means either memory or utilization."""

DataKind = Literal[
    Timed,
    "tests",
    "test_outcomes",
    "mask",
    "whole_job",
    "total_memory",
    "throttling",
    "memory_before",
    "memory_after",
    "host",
    "host_memory",
    "cpu_throttling",
    "time_limit",
    "stacks",
]
"""A kind of data that a finding or a budget depends on."""

_OF_JOB = (
    "tests",
    "test_outcomes",
    "mask",
    "host",
    "host_memory",
    "cpu_throttling",
    "whole_job",
    "time_limit",
    "stacks",
)
_NO_TESTS = "the recording has no tests; the pytest plugin marks them"


class Shortfall(NamedTuple):
    """A description of missing data, with the UUID of the affected device, if there is one."""

    message: str
    uuid: str | None = None


def is_enough(known_ns: int, expected_ns: int, least_share: float = MIN_KNOWN_SHARE) -> bool:
    """Whether the known time is a large enough share of the expected time."""
    return known_ns >= expected_ns * least_share


def sum_if_all_known(figures: Collection[float | None]) -> float | None:
    """Returns the sum of the figures, or None if there are none or any figure is unknown."""
    if not figures or None in figures:
        return None
    return sum(known(figures))


def is_known(device: DeviceReport, metric: Timed, least_share: float = MIN_KNOWN_SHARE) -> bool:
    """Whether one of the device's metrics was read for enough of the time."""
    known_ns = _known_ns(device, metric)
    if known_ns is None:
        return False
    return is_enough(known_ns, device.expected_ns, least_share)


def known_share(device: DeviceReport, metric: Timed) -> float:
    """The share of the expected time, from 0 to 1, for which one of the device's metrics was read."""
    known_ns = _known_ns(device, metric)
    if known_ns is None:
        return 0
    if not device.expected_ns:
        return 1
    return min(known_ns / device.expected_ns, 1)


def is_memory_known(report: Report) -> bool:
    """Whether the memory readings cover all of the job's devices, and include no neighbour's device."""
    if not report.devices or report.devices_outside_mask:
        return False
    if any(map(may_show_a_neighbour, report.devices)):
        return False
    return all(is_known(device, "memory") for device in report.devices)


def ran_whole(report: Report) -> bool:
    """Whether the job ran to completion, so that its peak usage was observed.

    A job that ended early, or had an out-of-memory error, did not.
    """
    if report.verdict or report.has_killed_run:
        return False
    if report.was_refused_memory:
        return False
    if report.exit_status is not None:
        return True
    # Without an exit status, a failure shows only in the commands and the tests.
    if report.has_failed_command:
        return False
    return not any(test.has_failed for test in report.tests)


def shortfalls(report: Report, kinds: Iterable[DataKind], least_share: float) -> Iterator[Shortfall]:
    """Yields a Shortfall for each piece of missing data that the given kinds require."""
    for kind in kinds:
        if kind in _OF_JOB:
            problem = _problem_of_job(report, kind, least_share)
            if problem:
                yield Shortfall(problem)
        elif kind != "memory_after" or not _is_memory_left_by_tests_known(report):
            yield from _shortfalls_of_devices(report, kind, least_share)


def _problem_of_job(report: Report, kind: DataKind, least_share: float) -> str | None:
    """Describes what is missing from a kind of data about the whole job, or returns None if nothing is."""
    if kind == "tests":
        return _problem_of_tests(report, least_share)
    if kind == "test_outcomes":
        return None if report.tests else _NO_TESTS
    if kind == "time_limit":
        has_limit = any(run.time_limit for run in report.runs)
        return None if has_limit else "the job's time limit is unknown; give it with --time-limit"
    if kind == "mask":
        unwatched = "the processes on the devices outside the mask could not be watched"
        return unwatched if report.has_unwatched_mask else None
    if kind == "stacks":
        return _problem_of_stacks(report)
    if kind == "whole_job":
        if ran_whole(report) or report.has_killed_run:  # a killed sampler is reported separately
            return None
        return "the job or a test failed, so it has not shown all that it uses"
    return _problem_of_host(report, kind, least_share)


def _problem_of_stacks(report: Report) -> str | None:
    if report.possible_stall is None:
        return None
    return (
        f"the job showed no progress for {format_duration_ns(report.possible_stall.duration_ns)}, and only "
        "its stacks could tell a hang from steady work; --python-hook takes those of Python processes"
    )


def _problem_of_host(report: Report, kind: DataKind, least_share: float) -> str | None:
    host = report.host
    if host is None:
        return "the host's metrics were not sampled" if kind == "host" else None
    if kind == "host_memory":
        problem = "the host's memory was short, and without a cgroup of its own the job's share is unknown"
        return problem if host.has_unexplained_shortage else None
    if kind == "cpu_throttling":
        return "the job's CPU quota and throttling are unknown" if host.cpu_throttled_ns is None else None
    expected_ns = max((device.expected_ns for device in report.devices), default=0)
    # Each run's first host sample arrives with its second tick, so expect one interval less per run.
    expected_ns -= sum(run.interval_ns for run in report.runs)
    if is_enough(host.sampled_ns, expected_ns, least_share):
        return None
    return "the host's metrics were seldom sampled"


def _problem_of_tests(report: Report, least_share: float) -> str | None:
    """Describes what is missing from the tests' memory figures, or returns None if enough is known.

    Tests are weighted by duration, because without allocator counters a test that starts and ends between two
    readings has no measured need.
    """
    if not report.tests:
        return _NO_TESTS
    measured_ns = [test.duration_ns for test in report.tests if _is_measured(test)]
    all_ns = sum(known(test.duration_ns for test in report.tests))
    if measured_ns and is_enough(sum(known(measured_ns)), all_ns, least_share):
        return None
    unknown_count = distinct_test_count(filterfalse(_is_measured, report.tests))
    return f"the memory of {unknown_count:,} of {distinct_test_count(report.tests):,} tests is unknown"


def _is_measured(test: TestReport) -> bool:
    return test.memory_need_bytes is not None or bool(test.most_need_bytes)


def _is_memory_left_by_tests_known(report: Report) -> bool:
    if any(device.has_counters for device in report.devices):
        return True
    return any(test.memory_left_bytes is not None for test in report.tests)


def _shortfalls_of_devices(report: Report, kind: DataKind, least_share: float) -> Iterator[Shortfall]:
    if report.devices_outside_mask and kind in ("memory", "utilization", "state"):
        yield Shortfall("the job used a GPU outside its mask, which was not sampled")
    labels = device_labels(report)
    for device in report.devices:
        label = labels[device.uuid]
        if _depends_on_unknown_owner(report, device, kind):
            remedy = "name the job's devices with a mask or --devices"
            yield Shortfall(f"{label}'s owner is unknown, and may be a neighbour; {remedy}", device.uuid)
        elif problem := _problem_of_device(device, kind, least_share):
            statuses = f" ({', '.join(device.statuses)})" if device.statuses else ""
            yield Shortfall(f"{label}'s {problem}{statuses}", device.uuid)


def _depends_on_unknown_owner(report: Report, device: DeviceReport, kind: DataKind) -> bool:
    """Whether this kind of data depends on a device whose owner is unknown.

    An unused device without faults affects only the utilization, by adding idle time.
    """
    if not device.owner_is_unknown:
        return False
    if kind == "utilization":
        return True
    if kind == "state" and any(fault.uuid == device.uuid for fault in report.faults):
        return True
    return may_show_a_neighbour(device)


def _problem_of_device(device: DeviceReport, kind: DataKind, least_share: float) -> str | None:
    """Describes what is missing from a kind of data on one device, as text after "GPU 0's"."""
    if kind in ("memory", "utilization", "state", "owners"):
        return _problem_of_metric(device, kind, least_share)
    value, problem = {
        "total_memory": (device.memory_total_bytes, "total memory is unknown"),
        "throttling": (device.throttled_ns, "throttling is unknown"),
        "memory_before": (device.before_job, "memory was not read before the job began"),
        "memory_after": (device.left_by_job, "memory was not read both before and after the job"),
    }[kind]
    return problem if value is None else None


def _problem_of_metric(device: DeviceReport, metric: Timed, least_share: float) -> str | None:
    noun = "list of processes and their owners" if metric == "owners" else metric
    if _known_ns(device, metric) is None:
        return f"{noun} is unknown"
    if is_known(device, metric, least_share):
        return None
    percent = floor(known_share(device, metric) * 100)
    return f"{noun} is known for {percent}% of the time, less than {least_share:.0%}"


def _known_ns(device: DeviceReport, metric: Timed) -> int | None:
    """Returns how long a metric was known, or None if it was never read."""
    if metric == "memory":
        return None if device.memory_peak_bytes is None else device.memory_known_ns
    if metric == "utilization":
        return device.utilization_known_ns if device.utilization else None
    if metric == "state":
        return max(device.utilization_known_ns, device.memory_known_ns) if device.samples else None
    return None if device.owners_known_ns == 0 else device.owners_known_ns
