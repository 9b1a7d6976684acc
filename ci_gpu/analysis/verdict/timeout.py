"""The cause `timeout`: the job ran out of time, or pytest-timeout ended a test."""

from typing import TYPE_CHECKING

from ci_gpu.analysis.evidence import in_tests
from ci_gpu.analysis.hangs.rests import lasted_until
from ci_gpu.analysis.hangs.wording import where_it_waits
from ci_gpu.analysis.interruptions import has_timed_out, interruption_ns, is_at_limit
from ci_gpu.analysis.replay.progress import SessionProgress, TimedOutTest
from ci_gpu.analysis.verdict.failed_run import FailedRun
from ci_gpu.analysis.verdict.timeout_wording import describe_limit
from ci_gpu.model.phrasing import count, listing, quoted
from ci_gpu.model.units import NS_PER_S, format_duration_ns
from ci_gpu.report.types import IdleStretch, Stretch, TestReport, Verdict

if TYPE_CHECKING:
    from ci_gpu.analysis.verdict.timeout_against_main import AgainstMain

_LEAST_SAMPLES = 2  # to say how busy a test kept the GPU
_STILL_PERCENT = 1  # a lower mean utilization counts as standing still
# A last wait is worth naming if it has lasted this long, or for this share of the run.
_LONG_WAIT_NS = 60 * NS_PER_S
_LONG_WAIT_SHARE = 0.5
_LEAST_TESTS_FOR_PACE = 3
_END_OF_WAIT_NS = 5 * NS_PER_S  # ending a job keeps the CPU busy, so its wait seems to end earlier


def verdict(failed: FailedRun) -> Verdict | None:
    """Blames the job's time limit, or else a test's own. A job that hung until then is a `stall` instead."""
    if has_timed_out(failed.run):
        return _job_timeout(failed)
    return _test_timeout(failed)


def _job_timeout(failed: FailedRun) -> Verdict:
    end_ns = interruption_ns(failed.run)
    interrupted = [test for test in failed.tests if not test.has_failed]
    ids = tuple(test.id for test in interrupted)
    session = _last_session(failed)
    main = _against_main(failed)
    sentences = [f"The job ran out of time{in_tests(ids)}, {_after_how_long(failed)}."]
    sentences += _how_far(failed, session)
    standstill = _standstill(failed)
    if standstill:
        sentences.append(standstill)
    elif more_ns := _more_time_ns(session, interrupted, main, end_ns):
        sentences.append(f"At that pace it needed about {format_duration_ns(more_ns)} more.")
    if main:
        sentences += main.where_the_time_went()
    slow_uuids = main.throttled_uuids() if main else ()
    if not standstill and not slow_uuids:
        sentences.append("Raise the limit, or split the job.")
    other_failures = failed.other_failures(ids)
    return Verdict(
        "timeout",
        retry=bool(slow_uuids) and not other_failures,
        message=" ".join(sentences) + other_failures,
        tests=ids,
        uuids=slow_uuids,
        kind="job_timeout",
        when=Stretch(end_ns, end_ns),
    )


def _after_how_long(failed: FailedRun) -> str:
    run = failed.run
    if run.time_limit and is_at_limit(run):
        return f"at {describe_limit(run.time_limit)}"
    return f"after {format_duration_ns(interruption_ns(run) - run.start_ns)}"


def _sessions(failed: FailedRun) -> list[SessionProgress]:
    return [session for session in failed.evidence.observed.sessions if failed.covers(session.collected_ns)]


def _last_session(failed: FailedRun) -> SessionProgress | None:
    """The session that was active last. Of several that ran side by side, it is an unfinished one."""
    sessions = _sessions(failed)
    if not sessions:
        return None
    last_collected_ns = max(session.collected_ns for session in sessions)
    current = [session for session in sessions if session.latest_ns >= last_collected_ns]
    return max(current, key=lambda session: (session.finished_count < session.test_count, session.latest_ns))


def _how_far(failed: FailedRun, session: SessionProgress | None) -> list[str]:
    if session is None or session.finished_count > session.test_count:  # as with xdist's `--dist each`
        phase = failed.report.phase_at(interruption_ns(failed.run) - 1)
        return [f"It had got as far as phase {quoted(phase.name)}."] if phase else []
    # Ranks are sessions that run side by side and have the same tests.
    is_one_of_several = any(
        other.test_count != session.test_count or other.latest_ns < session.collected_ns < session.latest_ns
        for other in _sessions(failed)
        if other.finished_count
    )
    subject = "Its last test session" if is_one_of_several else "It"
    return [f"{subject} had finished {session.finished_count:,} of {count(session.test_count, 'test')}."]


def _standstill(failed: FailedRun) -> str | None:
    """Says that the job may have hung at its end, if there is a sign of that."""
    report = failed.report
    places = "" if report.stall else where_it_waits(report)  # an earlier stall's stacks are outdated
    if wait := _last_wait(failed):
        duration = format_duration_ns(wait.duration_ns)
        return f"For the last {duration} neither its GPUs nor its CPU worked, so it may have hung.{places}"
    stall = report.possible_stall
    if stall and lasted_until(stall, interruption_ns(failed.run), failed.run.interval_ns):
        duration = format_duration_ns(stall.duration_ns)
        cure = places if places else " --python-hook would tell."
        return f"For the last {duration} it showed no progress, so it may have hung.{cure}"
    return f"It stood still shortly before, so it may have hung.{places}" if places else None


def _last_wait(failed: FailedRun) -> IdleStretch | None:
    """A long stretch without work that lasted until the job was ended."""
    end_ns = interruption_ns(failed.run)
    least_ns = min(_LONG_WAIT_NS, _LONG_WAIT_SHARE * (end_ns - failed.run.start_ns))
    for stretch in failed.report.idle_stretches:
        reaches_end = abs(end_ns - stretch.end_ns) <= _END_OF_WAIT_NS + 2 * failed.run.interval_ns
        if stretch.cause == "waiting" and reaches_end and stretch.duration_ns >= least_ns:
            return stretch
    return None


def _more_time_ns(
    session: SessionProgress | None, interrupted: list[TestReport], main: "AgainstMain | None", end_ns: int
) -> int | None:
    """Estimates how much longer the job would have run: by main's times, or else by its own pace so far."""
    if main and (more_ns := main.more_time_ns(session)):
        return more_ns
    if session is None or session.finished_count < _LEAST_TESTS_FOR_PACE:
        return None
    left_count = session.test_count - session.finished_count
    spent_ns = end_ns - session.collected_ns
    # A test that has taken most of the time shows that the others' pace says little.
    if left_count <= 0 or any(end_ns - test.start_ns > spent_ns / 2 for test in interrupted):
        return None
    return spent_ns * left_count // session.finished_count


def _against_main(failed: FailedRun) -> "AgainstMain | None":
    if not failed.evidence.settings.baseline:
        return None
    from ci_gpu.analysis.verdict.timeout_against_main import against_main

    return against_main(failed)


def _test_timeout(failed: FailedRun) -> Verdict | None:
    timed_out = _lasting_timeouts(failed)
    if not timed_out:
        return None
    test, timeout = timed_out[0]
    ids = tuple(dict.fromkeys(test.id for test, _ in timed_out))
    sentence = (
        f"Test {quoted(test.id)} hit its timeout of {format_duration_ns(timeout.limit_ns)}{_load(test)}"
    )
    sentences = [
        f"{sentence}, and pytest-timeout ended its process." if timeout.ended_process else f"{sentence}."
    ]
    main = _against_main(failed)
    if main and (usual_ns := main.usual_test_ns(test.id)) is not None:
        sentences.append(f"On main it takes {format_duration_ns(usual_ns)}.")
    if len(ids) > 1:
        others = listing(list(map(quoted, ids[1:])), 2)
        sentences.append(f"{count(len(ids) - 1, 'more test')} timed out: {others}.")
    sentences.append("pytest's output shows where it was.")
    return Verdict(
        "timeout",
        retry=False,
        message=" ".join(sentences) + failed.other_failures(ids),
        tests=ids,
        kind="test_timeout",
        when=Stretch(test.start_ns, test.end_ns),
    )


def _lasting_timeouts(failed: FailedRun) -> list[tuple[TestReport, TimedOutTest]]:
    """The tests whose last attempt timed out, the earliest first."""
    timeouts: dict[str, list[TimedOutTest]] = {}
    for timeout in failed.evidence.observed.timed_out_tests:
        timeouts.setdefault(timeout.id, []).append(timeout)
    return [
        (test, timeout)
        for test in failed.tests
        for timeout in timeouts.get(test.id, ())
        if test.was_running_at(timeout.time_ns)
    ]


def _load(test: TestReport) -> str:
    """Says how busy the GPU was during a test, unless other tests ran beside it."""
    if test.utilization_mean is None or test.samples < _LEAST_SAMPLES:
        return ""
    if test.utilization_mean < _STILL_PERCENT:
        return " while the GPU stood still"
    return "" if test.overlapped else f" at {test.utilization_mean:.0f}% GPU utilization"
