"""The end of a job: stops its samplers, sends what is unsent, and makes its reports."""

import contextlib
import os
import sys

from ci_gpu.analysis.build_report import build_report
from ci_gpu.baseline.summary import BaselineComparison
from ci_gpu.ci.integration.baselines import BaselineStore, comparison_fault, save_runs
from ci_gpu.ci.integration.budgets import BudgetResult, check_job
from ci_gpu.ci.integration.milestones import has_reached, reach
from ci_gpu.command.definition import SAMPLER_GROUPS
from ci_gpu.command.invocation import Invocation
from ci_gpu.model.errors import UserError
from ci_gpu.recording.checkpoint import read_delivery
from ci_gpu.recording.reader import Segment, segment_paths
from ci_gpu.report.formats import json_report, markdown, terminal
from ci_gpu.report.sections.headline import has_problem, nothing_sampled
from ci_gpu.report.types import Report
from ci_gpu.settings.given import resolve_settings
from ci_gpu.sidecar.client import stop_sampler
from ci_gpu.sidecar.location import jobs_samplers, named_directory
from ci_gpu.sidecar.own_recordings import jobs_segments
from ci_gpu.system.clock import Clock


class FinishedJob:
    """A job's recording and its report, once its sampler has stopped."""

    def __init__(self, call: Invocation, segments: list[Segment], store: BaselineStore | None) -> None:
        self._call = call
        self._store = store
        self.latest_segment = segments[-1]
        self.directory = self.latest_segment.directory
        self._shares_directory = len(segments) < len(segment_paths(self.directory))
        self.against: BaselineComparison | None = None
        self._report_before_comparing: Report | None = None
        self.report = build_report(segments, call.settings, series=True, compare=self._compare)

    def _compare(self, own_report: Report) -> BaselineComparison:
        assert self._store, "only a job with a baseline is compared"
        self._report_before_comparing = own_report
        self.against = self._store.compare([own_report])
        return self.against

    @property
    def own_report(self) -> Report:
        """The report of the recording alone, without the findings from the baseline comparison."""
        return self._report_before_comparing or self.report

    @property
    def is_published(self) -> bool:
        """Whether a hook of this job has called `publish`."""
        return has_reached(self.latest_segment, "published")

    def save_baseline(self, budget: BudgetResult) -> None:
        """Adds this run to the job's baseline, if a baseline is configured and the run qualifies."""
        if self._store and not budget.bars_baseline:
            save_runs(self._call, self._store, [self.own_report])

    def is_worth_a_summary(self, budget: BudgetResult) -> bool:
        """Whether the job's page should get a summary, according to the `annotate` setting."""
        when = self._call.settings.annotate
        if when == "problems":
            return has_problem(self.report) or budget.has_failed
        return when == "always"

    def publish(self, budget: BudgetResult) -> str:
        """Prints the summary to the log, and returns the Markdown for the job's page."""
        if warning := self._warning():
            self._call.warn(warning)
        style = terminal.style_for(sys.stdout, self._call.environ)
        print(terminal.render(self.report, style), end="", flush=True)
        reach(self.latest_segment, "published")
        parts = [budget.markdown(), markdown.render(self.report)]
        if self.report.verdict:  # show why the job failed before the budget result
            parts.reverse()
        return "\n".join(filter(None, parts))

    def _warning(self) -> str | None:
        """Returns the most serious problem with ci-gpu's own work, or None if there was no problem."""
        report = self.report
        if report.has_killed_run:
            return "the sampler died before the job ended; the report shows what it recorded"
        if not report.devices:
            # Warn unless the first hook already did. That hook does not wait for a slow driver or for a
            # container, so it may not have known that there are no devices.
            has_warned_at_start = has_reached(self.latest_segment, "warned-at-start")
            return None if has_warned_at_start else nothing_sampled(report)
        if fault := comparison_fault(self.against):
            return fault
        if report.delivery.has_unsent:
            cause = report.delivery.last_error or "the receiver was too slow"
            return f"some samples are not sent ({cause}); 'ci-gpu flush {self.directory}' sends them"
        return report.delivery.last_error

    def write_files(self, stem: str | None = None) -> dict[str, str]:
        """Writes the JSON and HTML reports into the recording's directory. Returns their paths, by format."""
        from ci_gpu.report.formats import html

        if stem is None:
            run_name = os.path.basename(self.latest_segment.path).removesuffix(".jsonl")
            stem = f"ci-gpu-{run_name}" if self._shares_directory else "ci-gpu"
        paths = {}
        for format_name, write in (("json", json_report.write), ("html", html.write)):
            paths[format_name] = os.path.join(self.directory, f"{stem}.{format_name}")
            with open(paths[format_name], "w", encoding="utf-8") as file:
                write(self.report, file)
        return paths


def read_final_settings(call: Invocation) -> None:
    """Fills `call.settings` for a job's last hook.

    Invalid settings are ignored silently, because the first hook has already warned about them.
    """
    call.settings = resolve_settings(
        call.environ, {}, (*SAMPLER_GROUPS, "findings", "ending"), lambda _: None
    )


def finish_job(
    call: Invocation,
    store: BaselineStore | None,
    *,
    flush_timeout_s: float,
    exit_status: int | None = None,
    job_status: str | None = None,
) -> FinishedJob | None:
    """Stops the job's samplers and reads its recording. Returns None if nothing was recorded.

    Call `read_final_settings` first. With a `flush_timeout_s` of 0, unsent samples are left for a later hook.
    """
    with call.warning_on_error("cannot report"):
        directory = named_directory(call.settings, call.environ)
        if directory is None:
            raise UserError("this job has no recording")
        samplers = jobs_samplers(directory, call.environ)
        for sampler in samplers:
            stop_sampler(sampler, exit_status, call.warn, job_status)
        if not samplers and call.settings.disabled:
            return None
        segments, are_own = jobs_segments(directory, call.settings, call.environ)
        if not are_own:
            raise UserError(f"{directory} has only the runs of other jobs")
        if flush_timeout_s:
            _flush(call, segments, flush_timeout_s)
        return FinishedJob(call, segments, store)
    return None


def check_budget(call: Invocation, job: FinishedJob | None) -> BudgetResult:
    """Checks the result of `finish_job` against the budget in the options."""
    if job is None:
        return check_job(call, None, None)
    return check_job(call, job.own_report, job.against)


def _flush(call: Invocation, segments: list[Segment], timeout_s: float) -> None:
    with_unsent_batches = [segment for segment in segments if read_delivery(segment).has_unsent]
    if not with_unsent_batches:
        return
    from ci_gpu.export.flush import Flusher

    flusher = Flusher(call.settings, call.environ, Clock(), lambda _: None, timeout_s)
    for segment in with_unsent_batches:
        with contextlib.suppress(UserError):  # the report shows any failure to send
            flusher.flush(segment)
