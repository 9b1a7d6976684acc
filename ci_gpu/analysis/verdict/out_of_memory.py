"""A test was refused a device's memory: what it asked for, and who held the rest."""

from ci_gpu.analysis.findings.evidence import usable_bytes
from ci_gpu.analysis.verdict.failed_run import FailedRun
from ci_gpu.model.records import Counters
from ci_gpu.model.units import format_size
from ci_gpu.report.names import count, listing, quoted
from ci_gpu.report.types import FailureReport, Holding, Verdict
from ci_gpu.settings import thresholds

_HOLDERS = {
    "earlier": ("an earlier test or a shared fixture", "Free that memory in a teardown."),
    "worker": ("another worker", "Run fewer workers on this GPU."),
    "neighbour": ("a neighbour", "Rerun the job on another node, or give it a GPU of its own."),
    "subprocess": ("its own subprocesses", ""),
    "job": ("another process of the job", "Stop that process first."),
    "unknown": ("a process of unknown owner", "Find out whose that process is."),
}
_IDLE_CONTEXTS = (
    "Only the contexts of idle workers were in its way. Run fewer workers, or give the test its need with "
    "@pytest.mark.ci_gpu(need=...), so that --pack runs it after they have shut down."
)
_TOO_MUCH = "The test needs more than this GPU has: shrink it, or use a larger GPU."


def lacks_memory(failed: FailedRun, failure: FailureReport) -> bool:
    """cuBLAS gives its error after a bad kernel too, and asks for little. So free memory rules it out."""
    if failure.error.failure != "cublas_allocation":
        return failure.error.failure == "out_of_memory"
    counters = failure.error.counters
    total_bytes = _total_bytes(failed, failure)
    if not counters or not total_bytes or failure.used_bytes is None:
        return True
    used_bytes = max(failure.used_bytes, counters.most_reserved_bytes or counters.end_reserved_bytes or 0)
    return total_bytes - used_bytes <= thresholds.MOST_USUAL_OUTSIDE_BYTES


def out_of_memory(failed: FailedRun) -> Verdict | None:
    failures = [each for each in failed.errors if lacks_memory(failed, each)]
    if not failures:
        return None
    first = failures[0]
    ids = list(dict.fromkeys(each.error.test for each in failures))
    shortage = _Shortage(failed, first)
    more = f" {count(len(ids) - 1, 'more test')} ran out of memory too." if len(ids) > 1 else ""
    besides = failed.besides(ids)
    retry = not besides and all(_Shortage(failed, each).is_a_neighbours_doing for each in failures)
    message = " ".join(filter(None, (shortage.request(), shortage.holders(), shortage.advice())))
    uuids = tuple(dict.fromkeys(each.uuid for each in failures if each.uuid))
    return Verdict("out_of_memory", retry, message + more + besides, tuple(ids), uuids)


def _total_bytes(failed: FailedRun, failure: FailureReport) -> int | None:
    device = next((d for d in failed.report.devices if d.uuid == failure.uuid), None)
    return failure.error.total_bytes or (usable_bytes(device) if device else None)


def _is_of_idle_contexts(holding: Holding) -> bool:
    """Whether it is of workers that ran no test, and had no more than a context each."""
    sizes_bytes = [process.memory_bytes or 0 for process in holding.processes]
    are_idle = holding.holder == "worker" and not holding.tests
    return are_idle and max(sizes_bytes, default=holding.size_bytes) <= thresholds.MOST_CONTEXT_BYTES


class _Shortage:
    """One refused allocation."""

    def __init__(self, failed: FailedRun, failure: FailureReport) -> None:
        self._error = failure.error
        self._holdings = failure.holdings
        self._evidence = failed.evidence
        self._is_packed = failed.report.is_packed
        self._device = failed.name(failure.uuid) if failure.uuid else "a GPU"
        self._total_bytes = _total_bytes(failed, failure)
        self._counters = counters = failure.error.counters or Counters()
        self._own_bytes = max(0, counters.end_bytes - counters.inherited_bytes)
        self._free_bytes = failure.error.free_bytes
        if self._free_bytes is None and self._total_bytes and failure.used_bytes is not None:
            used_bytes = max(failure.used_bytes, counters.end_reserved_bytes or 0)
            self._free_bytes = max(0, self._total_bytes - used_bytes)

    @property
    def is_a_neighbours_doing(self) -> bool:
        neighbours = [holding for holding in self._holdings if holding.holder == "neighbour"]
        return self._would_fit_without(sum(holding.size_bytes for holding in neighbours))

    def request(self) -> str:
        asked_bytes = self._error.requested_bytes
        free_bytes = self._error.free_bytes
        text = f"Test {quoted(self._error.test)} ran out of memory on {self._device}"
        text += f", asking for {format_size(asked_bytes)}" if asked_bytes else ""
        if self._total_bytes and free_bytes is not None:
            text += f" when {format_size(free_bytes)} of {format_size(self._total_bytes)} was free"
        elif self._total_bytes:
            text += f"{' of' if asked_bytes else ', which has'} {format_size(self._total_bytes)}"
        return text + "."

    def holders(self) -> str:
        parts = [f"{format_size(each.size_bytes)} by {self._describe(each)}" for each in self._holdings]
        if self._own_bytes > thresholds.MEMORY_NOISE_BYTES:
            parts.append(f"{format_size(self._own_bytes)} by the test itself")
        if (cache_bytes := self._cache_bytes) > thresholds.MEMORY_NOISE_BYTES:
            parts.append(f"{format_size(cache_bytes)} by its framework's cache")
        return f"Held then: {'; '.join(parts)}." if parts else ""

    def advice(self) -> str:
        asked_bytes = self._error.requested_bytes or 0
        allowed_bytes = self._error.allowed_bytes
        others = [holding for holding in self._holdings if holding.holder != "subprocess"]
        others_bytes = sum(holding.size_bytes for holding in others)
        need_bytes = asked_bytes + self._own_bytes + sum(h.size_bytes for h in self._holdings) - others_bytes
        if self._total_bytes and need_bytes > self._total_bytes:
            return _TOO_MUCH
        if allowed_bytes and asked_bytes + self._counters.end_bytes > allowed_bytes:
            return f"Its process had a limit of {format_size(allowed_bytes)}: raise it, or shrink the test."
        if others and self._would_fit_without(others_bytes):
            if self._is_packed and all(map(_is_of_idle_contexts, others)):
                return _IDLE_CONTEXTS
            blamed = "neighbour" if self.is_a_neighbours_doing else others[0].holder
            # A test that was filling the device piece by piece may have gone on to ask for more.
            was_filling = self._own_bytes > max(asked_bytes, others_bytes)
            fits = (
                "This request would have fit without the others. "
                if was_filling
                else "On its own it would have fit. "
            )
            return (fits if asked_bytes else "") + _HOLDERS[blamed][1]
        if asked_bytes and self._would_fit_without(others_bytes + self._cache_bytes):
            return (
                "The cache was too fragmented to serve it: try PYTORCH_ALLOC_CONF=expandable_segments:True."
            )
        is_all_own = (
            self._total_bytes and need_bytes + thresholds.MOST_USUAL_OUTSIDE_BYTES > self._total_bytes
        )
        return _TOO_MUCH if is_all_own else "Who held the rest is not known."

    @property
    def _cache_bytes(self) -> int:
        return max(0, (self._counters.end_reserved_bytes or 0) - self._counters.end_bytes)

    def _would_fit_without(self, held_bytes: int) -> bool:
        asked_bytes = self._error.requested_bytes
        free_bytes = self._free_bytes
        if not held_bytes or not self._total_bytes:
            return False
        if not asked_bytes:  # then only a holder of most of the device is blamed
            return held_bytes * 2 >= self._total_bytes
        if self._error.free_bytes is None and free_bytes is not None and asked_bytes <= free_bytes:
            return held_bytes * 2 >= self._total_bytes  # the readings have missed what filled the device
        return free_bytes is not None and free_bytes < asked_bytes <= free_bytes + held_bytes

    def _describe(self, holding: Holding) -> str:
        tests = listing([quoted(test) for test in holding.tests if test != self._error.test], 2)
        if holding.holder == "earlier" and holding.tests:
            return f"what the earlier test {tests} left" if tests else "what its own earlier attempt left"
        if tests:
            return f"another worker, in {tests}"
        processes = sorted(holding.processes, key=lambda process: -(process.memory_bytes or 0))
        named = self._evidence.describe([process._replace(memory_bytes=None) for process in processes], 2)
        return _HOLDERS[holding.holder][0] + (f": {named}" if processes else "")
