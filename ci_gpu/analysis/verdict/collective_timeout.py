"""The cause `stall`, of the kind `collective_timeout`: a collective gave up waiting for some ranks."""

from ci_gpu.analysis.hangs.wording import Diagnosis
from ci_gpu.analysis.verdict.failed_run import FailedRun, subject_of, time_of
from ci_gpu.model.meters import known
from ci_gpu.model.records import Failure
from ci_gpu.model.units import NS_PER_MS, format_duration_ns
from ci_gpu.report.places import name_ranks
from ci_gpu.report.types import Verdict

_ADVICE = " To see where each rank waits, use --python-hook with a --stall-after below that timeout."


def timeout_verdict(failed: FailedRun, diagnosis: Diagnosis) -> Verdict | None:
    """Blames a collective's timeout, if that came first. `diagnosis` is of the stall that led up to it."""
    timeouts = failed.caused_by("collective_timeout")
    if not timeouts:
        return None
    errors = [timeout.error for timeout in timeouts]
    # A test that has started the ranks repeats their error, without a rank.
    first = next((error for error in errors if error.rank is not None), errors[0])
    message = f"{subject_of(first)} gave up on a collective"
    if waits_ms := known(error.timeout_ms for error in errors):
        message += f" that timed out after {format_duration_ns(waits_ms[0] * NS_PER_MS)}."
    else:
        message += " that timed out."
    missing_ranks = _named_as_missing(errors) or diagnosis.ranks or _only_other_rank(failed, errors)
    if missing_ranks and missing_ranks != diagnosis.ranks:
        message += f" {name_ranks(missing_ranks).capitalize()} did not join it in time."
    ids = failed.tests_of(timeouts)
    return Verdict(
        "stall",
        retry=False,
        message=message + (diagnosis.text or _ADVICE) + failed.other_failures(ids),
        tests=ids,
        kind="collective_timeout",
        ranks=missing_ranks or None,
        when=time_of(first),
    )


def _named_as_missing(errors: list[Failure]) -> tuple[int, ...]:
    """The ranks that the first error to name any has waited for."""
    return next((tuple(sorted(error.missing_ranks)) for error in errors if error.missing_ranks), ())


def _only_other_rank(failed: FailedRun, errors: list[Failure]) -> tuple[int, ...]:
    """The one rank that did not time out, if all others did.

    Of several that are silent, any may have been waiting too when its launcher ended it.
    """
    processes = known(failed.evidence.observed.python_processes.get(error.process) for error in errors)
    world_sizes = set(known(process.world_size for process in processes))
    if len(world_sizes) != 1:
        return ()
    (world_size,) = world_sizes
    waiting_ranks = set(known(error.rank for error in errors))
    if len(waiting_ranks) != world_size - 1:
        return ()
    return tuple(rank for rank in range(world_size) if rank not in waiting_ranks)
