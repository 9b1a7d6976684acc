"""Lists a recording's runs, and lays them end to end on the Report's clock."""

from ci_gpu.analysis.figures import none_if_empty
from ci_gpu.analysis.interruptions import with_enforced_limit, with_failed_task
from ci_gpu.model.records import End, RunStart, Task, Termination
from ci_gpu.model.units import NS_PER_S, iso_time
from ci_gpu.report.types import JobReport, RunReport


class RunLog:
    """Collects runs in order of their start times. Report time omits the time between runs."""

    def __init__(self) -> None:
        self.reports: list[RunReport] = []
        self.is_simulated = False
        self.have_overlap = False  # two runs overlapped for longer than a handover between samplers takes
        self._latest_end_ns = 0  # in Unix time
        self._offset_ns = 0
        self._terminations: dict[str, Termination] = {}  # of the current run, by reason
        self._failed_task: Task | None = None  # the current run's first task to fail

    @property
    def duration_ns(self) -> int:
        """The time during which at least one run was active."""
        return self._latest_end_ns + self._offset_ns

    def begin(self, run: RunStart) -> int:
        """Begins a run, and returns the offset that converts its Unix times to Report time."""
        handover_ns = 2 * run.interval_ns + NS_PER_S
        self.have_overlap |= self._latest_end_ns - run.time_ns > handover_ns
        self.is_simulated |= run.simulated
        self._offset_ns -= max(0, run.time_ns - self._latest_end_ns)
        return self._offset_ns

    def add_termination(self, termination: Termination) -> None:
        """Notes that ci-gpu has ended processes in the current run."""
        self._terminations[termination.reason] = termination

    def add_task(self, task: Task) -> None:
        """Notes a task's failure, since the scheduler may kill the sampler before the run has a status."""
        if task.exit_status and self._failed_task is None:
            self._failed_task = task._replace(time_ns=task.time_ns + self._offset_ns)

    def end(
        self,
        run: RunStart,
        end_ns: int,
        end: End | None,
        *,
        cancelled_ns: int | None,
        has_devices: bool,
        failed_phase: str | None,
    ) -> None:
        """Ends the run at the Unix time `end_ns`. `end` is None if its sampler wrote no last record."""
        self._latest_end_ns = max(self._latest_end_ns, end_ns)
        report = RunReport(
            run_id=none_if_empty(run.run_id),
            job=_job_report(run),
            start_ns=run.time_ns + self._offset_ns,
            duration_ns=end_ns - run.time_ns,
            interval_ns=run.interval_ns,
            exit_status=None,
            exporting=run.wire.exporting,
            has_devices=has_devices,
            cancelled_ns=cancelled_ns,
            ignored_findings=run.ignored_findings,
            time_limit=run.time_limit,
            failed_phase=failed_phase,
        )
        if end:
            report = report._replace(
                exit_status=end.exit_status, end_reason=end.reason, job_status=end.job_status
            )
        if self._failed_task:
            report = with_failed_task(report, self._failed_task)
            self._failed_task = None
        if stall := self._terminations.pop("stall", None):
            report = report._replace(terminated_ns=stall.time_ns + self._offset_ns)
        if leftovers := self._terminations.pop("leftovers", None):
            report = report._replace(ended_leftovers=leftovers.leftovers)
        self.reports.append(with_enforced_limit(report))


def _job_report(run: RunStart) -> JobReport:
    job = run.job

    def attribute(name: str) -> str | None:
        return none_if_empty(str(job.resource.get(name, "")))

    return JobReport(
        id=job.id,
        name=job.name,
        url=job.url,
        host=none_if_empty(job.host),
        start=iso_time(run.time_ns),
        key=job.key,
        build_id=attribute("cicd.pipeline.run.id"),
        shard=job.shard,
        attempt=job.attempt,
        revision=attribute("vcs.ref.head.revision"),
        head_revision=attribute("ci.gpu.change.head_revision"),
    )
