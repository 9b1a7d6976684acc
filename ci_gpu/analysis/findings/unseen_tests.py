"""The finding about a job that was to have its tests measured, and showed none."""

from collections.abc import Iterator

from ci_gpu.analysis.evidence import Evidence, Statement

_CURE = (
    "let them inherit PYTHONPATH and CI_GPU_INBOX: in tox add both to pass_env, with sudo run "
    "'sudo -E PYTHONPATH=$PYTHONPATH ...', and in a container add the flags of 'ci-gpu docker-args'. "
    "For a job without tests, use --python-hook in place of --tests."
)


def no_tests_seen(evidence: Evidence) -> Iterator[Statement]:
    """The job has `--tests`, but no test reported, and nothing else explains why."""
    report = evidence.report
    if not evidence.observed.lacks_wanted_tests or not _has_watched_whole_job(evidence):
        return
    if report.verdict and report.verdict.cause != "other":
        return  # the cause may well have kept the tests from starting
    if any(failure.error.test for failure in evidence.observed.failures):
        return  # the runner was seen, and failed to collect its tests
    condition = "If the job got as far as its tests" if report.verdict else "If the job runs tests"
    yield Statement(f"No test was seen, although --tests is on. {condition}, {_CURE}")


def _has_watched_whole_job(evidence: Evidence) -> bool:
    """Whether a sampler was there for any test that the job was going to run."""
    report = evidence.report
    if report.state != "ended" or report.is_cut_at_limit:
        return False
    return all(run.has_devices and not run.was_cancelled for run in report.runs)
