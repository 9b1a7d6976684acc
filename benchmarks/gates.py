"""Times `wait` and `pick` on 8 simulated NVIDIA GPUs that qualify, and `rank` on 10,000 reports.

    python -m benchmarks.gates

Exits 1 if one goes over its budget.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from ci_gpu.model.job import Job
from tests.support.nvidia import Nvidia
from tests.support.program import Program
from tests.support.recordings import Recording

GATE_BUDGET_S = 0.5
RANK_BUDGET_S = 5
REPORTS = 10_000
JOBS = 200
HOSTS = 50


def median_s(program: Program, rounds: int, *args: object) -> float:
    times_s = []
    for _ in range(rounds):
        began_s = time.monotonic()
        program.run(*args)
        times_s.append(time.monotonic() - began_s)
    return statistics.median(times_s)


def write_reports(program: Program, folder: Path) -> None:
    """Copies of a real report on 8 GPUs, each as another run."""
    job = Job("HOST_NAME", id="JOB_ID", name="JOB_NAME")
    Recording(8, job=job).samples([90, 0] * 30, 20).fault(3).end().write(program.recording)
    report = program.report()
    folder.mkdir()
    for number in range(REPORTS):
        report["runs"][0]["run_id"] = f"{number:032x}"
        text = json.dumps(report, indent=2).replace("JOB_ID", str(number))
        text = text.replace("JOB_NAME", f"job {number % JOBS}").replace("HOST_NAME", f"node-{number % HOSTS}")
        (folder / f"{number}.json").write_text(text)
    ranked = json.loads(program.run("rank", folder, "--json").stdout)
    if (counted := sum(row["runs"] for row in ranked["jobs"])) != REPORTS:
        sys.exit(f"rank counted {counted} of {REPORTS} runs")


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        program = Program(folder)
        program.env["CI_GPU_LOCK_DIR"] = str(folder / "locks")
        driver = Nvidia(folder / "nvidia")
        driver.install(program.env)
        driver.add_gpus(8)
        write_reports(program, folder / "reports")
        rows = [
            ("wait", median_s(program, 11, "wait", "--free", "1GiB"), GATE_BUDGET_S),
            ("pick", median_s(program, 11, "pick", "--count", 2), GATE_BUDGET_S),
            ("rank", median_s(program, 3, "rank", folder / "reports"), RANK_BUDGET_S),
        ]
    for command, seconds, budget_s in rows:
        print(f"{command}: {seconds:.2f} s (budget {budget_s})")
    return int(any(seconds >= budget_s for _, seconds, budget_s in rows))


if __name__ == "__main__":
    sys.exit(main())
