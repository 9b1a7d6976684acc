"""The end of a job: stop, flush, and the reports."""

import contextlib
import os
import sys

from ci_gpu.analysis.build_report import build_report
from ci_gpu.baseline.summary import Against
from ci_gpu.cli.common import SAMPLER_GROUPS, Invocation
from ci_gpu.cli.hooks.budgets import Checked
from ci_gpu.cli.hooks.job import has_reached, is_cached, own_key, reach
from ci_gpu.model.errors import UserError
from ci_gpu.recording.checkpoint import read_delivery
from ci_gpu.recording.reader import Segment, segment_paths
from ci_gpu.report.formats import json_report, markdown, terminal
from ci_gpu.report.sections import wording
from ci_gpu.report.types import Report
from ci_gpu.settings.declarations import resolve_settings
from ci_gpu.sidecar.client import stop_sampler
from ci_gpu.sidecar.location import jobs_samplers, jobs_segments, named_directory
from ci_gpu.system.clock import Clock

DEFAULT_STEM = "ci-gpu"


class Ending:
    """A job's recording, once its sampler has stopped."""

    def __init__(self, call: Invocation, segments: list[Segment]) -> None:
        self._call = call
        self.latest = segments[-1]
        self.directory = self.latest.directory
        self._has_company = len(segments) < len(segment_paths(self.directory))
        self.against: Against | None = None
        self._compared_report: Report | None = None
        self.report = build_report(segments, call.settings, series=True, compare=self._compare)

    @property
    def own_report(self) -> Report:
        """What the recording shows by itself, without what the baseline adds."""
        return self._compared_report or self.report

    def _compare(self, own_report: Report) -> Against:
        from ci_gpu.cli.hooks.baselines import compare

        self._compared_report = own_report
        self.against = compare(self._call, [own_report])
        return self.against

    def save_baseline(self, budget: Checked | None) -> None:
        """Growth that has reached the default branch is the new normal, so it keeps no run out."""
        if self._call.settings.baseline and not (budget and budget.fails_beyond_growth):
            from ci_gpu.cli.hooks.baselines import save

            save(self._call, [self.own_report])

    @property
    def is_published(self) -> bool:
        return has_reached(self.latest, "published")

    def is_worth_a_summary(self, budget: Checked | None) -> bool:
        """By the setting `annotate`."""
        when = self._call.settings.annotate
        has_problem = wording.has_problem(self.report) or bool(budget and budget.status)
        return when == "always" or (when == "problems" and has_problem)

    def publish(self, budget: Checked | None) -> str:
        """Tells the log, and returns the Markdown for the job's page."""
        if warning := self._warning():
            self._call.warn(warning)
        print(
            terminal.render(self.report, terminal.style_for(sys.stdout, self._call.environ)),
            end="",
            flush=True,
        )
        reach(self.latest, "published")
        answer = budget.markdown() if budget else ""
        parts = (answer, markdown.render(self.report))
        return "\n".join(filter(None, reversed(parts) if self.report.verdict else parts))

    def _warning(self) -> str | None:
        report = self.report
        if report.has_killed_run:
            return "the sampler died before the job ended; the report shows what it recorded"
        if not report.devices:
            # The start does not wait for a slow driver, or for a container.
            return None if has_reached(self.latest, "warned-at-start") else wording.nothing_sampled(report)
        if self.against and self.against.problem and not self.against.is_missing:
            return self.against.problem
        if report.delivery.is_owing:
            cause = report.delivery.last_error or "the receiver was too slow"
            return f"some samples are not sent ({cause}); 'ci-gpu flush {self.directory}' sends them"
        return report.delivery.last_error

    def write_files(self, stem: str = DEFAULT_STEM) -> dict[str, str]:
        """The paths of the reports, by format."""
        from ci_gpu.report.formats import html

        paths = {}
        if self._has_company and stem == DEFAULT_STEM:  # another job's reports may be there too
            stem += "-" + os.path.basename(self.latest.path).removesuffix(".jsonl")
        for kind, write in (("json", json_report.write), ("html", html.write)):
            paths[kind] = os.path.join(self.directory, f"{stem}.{kind}")
            with open(paths[kind], "w", encoding="utf-8") as file:
                write(self.report, file)
        return paths


def end_job(
    call: Invocation, *, flush_timeout_s: float, exit_status: int | None = None, job_status: str | None = None
) -> Ending | None:
    """None if nothing was recorded."""
    # The start has warned of bad settings.
    call.settings = resolve_settings(
        call.environ, {}, (*SAMPLER_GROUPS, "findings", "ending"), lambda _: None
    )
    if is_cached(call):
        from ci_gpu.cli.hooks.baselines import restored_path

        call.settings = call.settings._replace(baseline=restored_path(call, own_key(call)))
    with call.surviving("cannot report"):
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
        owing = [segment for segment in segments if read_delivery(segment).is_owing]
        if flush_timeout_s and owing:
            from ci_gpu.export.flush import Flusher

            flusher = Flusher(call.settings, call.environ, Clock(), lambda _: None, flush_timeout_s)
            for segment in owing:
                with contextlib.suppress(UserError):  # the report tells how it went
                    flusher.flush(segment)
        return Ending(call, segments)
    return None
