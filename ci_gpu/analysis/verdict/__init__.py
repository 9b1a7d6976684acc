"""Says why a job failed. Each cause needs its evidence, and without any the cause is `other`."""

from ci_gpu.analysis.findings.evidence import Evidence
from ci_gpu.analysis.verdict.causes import host_out_of_memory, node_fault, other, stall
from ci_gpu.analysis.verdict.failed_run import FailedRun
from ci_gpu.analysis.verdict.out_of_memory import out_of_memory
from ci_gpu.report.types import Report, Verdict
from ci_gpu.settings.declarations import Settings

_CAUSES = (node_fault, host_out_of_memory, out_of_memory, stall)  # the first that has evidence is given
MAX_TESTS = 100


def find_verdict(report: Report, *, names_strangers: bool = True) -> Verdict | None:
    """None unless a run is known to have failed, or its sampler was killed."""
    runs = [run for run in report.runs if run.has_failed]
    if report.state == "killed":
        runs += [run for run in report.runs if run.end_reason is None]
    if not runs:
        return None
    failed = FailedRun(Evidence(report, Settings(), names_strangers), runs[0])
    verdict = next(filter(None, (cause(failed) for cause in _CAUSES)), None) or other(failed)
    return verdict._replace(tests=tuple(dict.fromkeys(verdict.tests))[:MAX_TESTS])
