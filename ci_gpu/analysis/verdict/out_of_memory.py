"""The cause `out_of_memory`: the job ran out of device memory. The verdict says who held the rest."""

from collections.abc import Iterable, Sequence

from ci_gpu.analysis.evidence import largest_first
from ci_gpu.analysis.figures import exceeds, lower_bound
from ci_gpu.analysis.observations import FailureReport, Holding
from ci_gpu.analysis.verdict.failed_run import FailedRun, distinct, ranks_of, subject_of, time_of
from ci_gpu.analysis.verdict.first_cause import device_bytes, lacks_memory
from ci_gpu.model.devices import Process
from ci_gpu.model.meters import known
from ci_gpu.model.phrasing import count, listing, quoted
from ci_gpu.model.records import Counters, Failure
from ci_gpu.model.units import format_size
from ci_gpu.report.types import Verdict
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES, MOST_CONTEXT_BYTES, MOST_USUAL_OUTSIDE_BYTES

_HOLDER_NAMES = {
    "earlier": "an earlier test or a shared fixture",
    "worker": "another worker",
    "neighbour": "a neighbour",
    "subprocess": "its own subprocesses",
    "job": "another process of the job",
    "unknown": "a process of unknown owner",
    "own": "the process itself",
    "ended": "the job's own work",
}
_CURES = {
    "earlier": "Free that memory in a teardown.",
    "worker": "Run fewer workers on this GPU.",
    "neighbour": "Rerun the job on another node, or give it a GPU of its own.",
    "job": "Stop that process first, or give it another GPU.",
    "unknown": "Find out whose that process is.",
}
_IDLE_CONTEXTS = (
    "Only the contexts of idle workers were in its way. Run fewer workers, or give the test its need with "
    "@pytest.mark.ci_gpu(need=...), so that --pack runs it after they have shut down."
)
_FRAGMENTED = "The cache was too fragmented to serve it: try PYTORCH_ALLOC_CONF=expandable_segments:True."
_TOO_MUCH = "The {} needs more than this GPU has: shrink it, or use a larger GPU."
_CROWDED = "Run fewer of those processes at once, or use a larger GPU."


def verdict(failed: FailedRun) -> Verdict | None:
    """Explains the first out-of-memory error. A retry is advised only if neighbours caused every failure."""
    if failed.first_cause is None or not lacks_memory(failed.evidence, failed.first_cause):
        return None
    failures = [failure for failure in failed.failures if lacks_memory(failed.evidence, failure)]
    first = failures[0].error
    ids = failed.tests_of(failures)
    message = _FailedAllocation(failed, failures[0]).explanation()
    more_ids = distinct(each.error.test for each in failures if each.error.test not in ("", first.test))
    if more_ids:
        names = listing(list(map(quoted, more_ids)), 2)
        message += f" {count(len(more_ids), 'more test')} ran out of memory too: {names}."
    other_failures = failed.other_failures([*ids, *failed.victims_of(first)])
    allocations = [_FailedAllocation(failed, failure) for failure in _without_echoes(failures)]
    return Verdict(
        "out_of_memory",
        retry=not other_failures and all(allocation.is_caused_by_neighbour() for allocation in allocations),
        message=message + other_failures,
        tests=ids,
        uuids=distinct(known(failure.uuid for failure in failures)),
        ranks=ranks_of(failure.error for failure in failures),
        when=time_of(first),
    )


def _without_echoes(failures: Sequence[FailureReport]) -> list[FailureReport]:
    """Leaves out the errors by which a test or a launcher only passes on the error of its process."""
    first_places: dict[object, tuple[str, str | None]] = {}
    originals = []
    for failure in failures:
        error = failure.error
        seen_in, process = first_places.setdefault((error.test, error.rank), (error.seen_in, error.process))
        if seen_in != "exit" or process == error.process:
            originals.append(failure)
    return originals


class _FailedAllocation:
    """One failed allocation, and the state of the device's memory at that time."""

    def __init__(self, failed: FailedRun, failure: FailureReport) -> None:
        self._evidence = failed.evidence
        self._uuid = failure.uuid
        self._error = failure.error
        self._noun = "test" if failure.error.test else "process"
        self._holdings = [_as_seen_by(failure.error, holding) for holding in failure.holdings]
        self._requested_bytes = failure.error.requested_bytes
        self._total_bytes = device_bytes(failed.evidence, failure)
        # The next three sizes are lower bounds. Without counters only the error's own figure is known.
        counters = failure.error.counters or Counters(end_bytes=lower_bound(failure.error.live_bytes))
        self._live_bytes = counters.end_bytes
        self._own_bytes = max(0, counters.end_bytes - counters.inherited_bytes)
        self._cache_bytes = max(0, lower_bound(counters.end_reserved_bytes) - counters.end_bytes)
        self._free_bytes = failure.error.free_bytes
        if self._free_bytes is None:
            self._free_bytes = _free_bytes_by_readings(failure, counters, self._total_bytes)

    def explanation(self) -> str:
        """Says what the test asked for, who held the memory, and what to do."""
        sentences = [self._request()]
        holders = self._holders()
        if holders:
            when = "at its fullest" if self._error.seen_in == "log" else "then"
            sentences.append(f"Held {when}: {'; '.join(holders)}.")
        sentences.append(self._advice())
        return " ".join(sentences)

    def is_caused_by_neighbour(self) -> bool:
        return self._would_fit_without(_held_bytes(self._held_by("neighbour")))

    def _request(self) -> str:
        device = self._evidence.name(self._uuid) if self._uuid else "a GPU"
        text = f"{subject_of(self._error)} ran out of memory on {device}"
        if self._requested_bytes:
            text += f", asking for {format_size(self._requested_bytes)}"
        if not self._total_bytes:
            return f"{text}."
        total = format_size(self._total_bytes)
        if self._error.free_bytes is not None:
            return f"{text} when {format_size(self._error.free_bytes)} of {total} was free."
        return f"{text} of {total}." if self._requested_bytes else f"{text}, which has {total}."

    def _holders(self) -> list[str]:
        holders = [
            f"{format_size(holding.size_bytes)} by {self._describe(holding)}" for holding in self._holdings
        ]
        if self._own_bytes > MEMORY_NOISE_BYTES and not self._held_by("own", "ended"):
            itself = "the test itself" if self._error.seen_in == "test" else _HOLDER_NAMES["own"]
            holders.append(f"{format_size(self._own_bytes)} by {itself}")
        if self._cache_bytes > MEMORY_NOISE_BYTES:
            holders.append(f"{format_size(self._cache_bytes)} by its framework's cache")
        return holders

    def _describe(self, holding: Holding) -> str:
        tests = listing([quoted(test) for test in holding.tests if test != self._error.test], 2)
        if holding.holder == "earlier" and holding.tests:
            return f"what the earlier test {tests} left" if tests else "what its own earlier attempt left"
        if tests:
            return f"another worker, in {tests}"
        name = _HOLDER_NAMES[holding.holder]
        if holding.holder == "subprocess" and self._error.seen_in == "exit":
            name = f"other processes of that {self._noun}"
        if not holding.processes or holding.holder == "own":
            return name
        # Omit the processes' sizes, since the message has just given their sum.
        processes = [process._replace(memory_bytes=None) for process in largest_first(holding.processes)]
        text = f"{name}: {self._evidence.describe(processes, 2)}"
        origin = self._test_that_started(processes[0]) if holding.holder in ("earlier", "job") else ""
        return f"{text}, left running by test {quoted(origin)}" if origin else text

    def _test_that_started(self, holder: Process) -> str:
        """The id of the earlier test during which a process, or a Python process above it, started."""
        hooked = known(map(self._evidence.observed.python_processes.get, holder.lineage))
        return next((process.test for process in hooked if process.test not in ("", self._error.test)), "")

    def _held_by(self, *holders: str) -> list[Holding]:
        return [holding for holding in self._holdings if holding.holder in holders]

    def _advice(self) -> str:
        least_requested_bytes = lower_bound(self._requested_bytes)
        others = self._held_by(*_CURES)
        # The driver's figure for the process includes its cache, so the live memory is preferred.
        own_bytes = self._own_bytes or _held_bytes(self._held_by("own"))
        least_need_bytes = least_requested_bytes + own_bytes + _held_bytes(self._held_by("subprocess"))
        if self._is_beyond_device(least_need_bytes):
            return _TOO_MUCH.format(self._noun)
        allowed_bytes = self._error.allowed_bytes
        if allowed_bytes and least_requested_bytes + self._live_bytes > allowed_bytes:
            limit = format_size(allowed_bytes)
            return f"Its process had a limit of {limit}: raise it, or shrink the {self._noun}."
        if self._would_fit_without(_held_bytes(others)):
            return self._advice_on_holders(others)
        if self._requested_bytes and self._would_fit_without(_held_bytes(others) + self._cache_bytes):
            return _FRAGMENTED
        if self._is_beyond_device(least_need_bytes + MOST_USUAL_OUTSIDE_BYTES):
            return _TOO_MUCH.format(self._noun)
        return self._advice_on_ended() or "Who held the rest is not known."

    def _advice_on_ended(self) -> str | None:
        """The advice for an error from a log, if the job's own work left no room for the request."""
        ended = self._held_by("ended")
        if not self._would_fit_without(_held_bytes(ended)):
            return None
        return _CROWDED if len(ended[0].processes) > 1 else "Shrink that work, or use a larger GPU."

    def _advice_on_holders(self, others: Sequence[Holding]) -> str:
        """The advice for a request that would have fit without `others`, which are sorted largest first."""
        if self._evidence.report.is_packed and all(map(_is_of_idle_contexts, others)):
            return _IDLE_CONTEXTS
        cure = _CURES["neighbour" if self.is_caused_by_neighbour() else others[0].holder]
        if not self._requested_bytes:
            return cure
        # A test that was filling the device piece by piece may have gone on to ask for more.
        was_filling = self._own_bytes > max(self._requested_bytes, _held_bytes(others))
        if was_filling:
            return f"This request would have fit without the others. {cure}"
        return f"On its own it would have fit. {cure}"

    def _is_beyond_device(self, size_bytes: int) -> bool:
        if not self._total_bytes:
            return False
        return size_bytes > self._total_bytes

    def _would_fit_without(self, held_bytes: int) -> bool:
        """Whether the request is known to have fit if `held_bytes` more had been free."""
        if not held_bytes or not self._total_bytes:
            return False
        # If the figures cannot decide, blame only a holder of at least half the device.
        is_half_the_device = held_bytes * 2 >= self._total_bytes
        if not self._requested_bytes:
            return is_half_the_device
        if self._free_bytes is None:
            return False
        lacking_bytes = self._requested_bytes - self._free_bytes
        if lacking_bytes > 0:
            return lacking_bytes <= held_bytes
        # There seems to have been room. If that comes from the readings and not from the error, the readings
        # missed whatever filled the device.
        return self._error.free_bytes is None and is_half_the_device


def _as_seen_by(error: Failure, holding: Holding) -> Holding:
    """Counts the other processes of a failed subprocess's test as that test's own."""
    is_of_same_test = holding.holder == "worker" and set(holding.tests) == {error.test}
    if error.seen_in == "exit" and is_of_same_test:
        return holding._replace(holder="subprocess", tests=())
    return holding


def _free_bytes_by_readings(
    failure: FailureReport, counters: Counters, total_bytes: int | None
) -> int | None:
    if not total_bytes or failure.used_bytes is None:
        return None
    used_bytes = max(known([failure.used_bytes, counters.end_reserved_bytes]))
    return max(0, total_bytes - used_bytes)


def _held_bytes(holdings: Iterable[Holding]) -> int:
    return sum(holding.size_bytes for holding in holdings)


def _is_of_idle_contexts(holding: Holding) -> bool:
    """Whether the memory belongs to idle workers that each held no more than a context."""
    if holding.holder != "worker" or holding.tests:
        return False
    if not holding.processes:
        return holding.size_bytes <= MOST_CONTEXT_BYTES
    return not any(exceeds(process.memory_bytes, MOST_CONTEXT_BYTES) for process in holding.processes)
