"""Asks Slurm's controller for a job's times, which Slurm before 23.02 does not put in variables."""

import subprocess
from collections.abc import Mapping

from ci_gpu.settings import timeouts


def start_and_end(job_id: str, environ: Mapping[str, str]) -> tuple[str, str]:
    """Returns the Unix times at which a job started and must end. They are empty if `squeue` does not say."""
    # A user's SQUEUE_ variables could filter the job out.
    variables = {name: value for name, value in environ.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(
            ["squeue", "--noheader", f"--jobs={job_id}", "--format=%A %S %e"],
            env=variables | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeouts.SCHEDULER_S,
        )
    except (OSError, subprocess.TimeoutExpired):
        return "", ""
    for line in done.stdout.splitlines():  # the id of an array lists all its jobs
        match line.split():
            case [listed_id, start, end] if listed_id == job_id:
                return start, end
    return "", ""
