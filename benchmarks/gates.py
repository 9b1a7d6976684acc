"""Times `wait` and `pick` on 8 simulated NVIDIA GPUs that qualify, and `rank` on 10,000 reports.

    python -m benchmarks.gates [--against DIR]

Exits 1 if one goes over its budget. With --against, `rank` must also be no slower than that of another
release, whose source is in DIR.
"""

import argparse
import json
import statistics
import subprocess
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


def rank_times_s(reports: Path, sources: list[Path]) -> list[float]:
    """Returns the median time of `rank` from each source. They take turns, so that they share any noise."""
    times_s: list[list[float]] = [[] for _ in sources]
    for _ in range(3):
        for source, own_times_s in zip(sources, times_s, strict=True):
            began_s = time.monotonic()
            command = [sys.executable, "-m", "ci_gpu", "rank", reports]
            subprocess.run(command, cwd=source, stdout=subprocess.DEVNULL, check=True)
            own_times_s.append(time.monotonic() - began_s)
    return list(map(statistics.median, times_s))


def write_reports(program: Program, folder: Path) -> None:
    """Copies of a real report on 8 GPUs, each as another run."""
    job = Job("HOST_NAME", id="JOB_ID", name="JOB_NAME")
    Recording(8, job=job).samples([90, 0] * 30, 20).fault(3).end().write(program.recording)
    report = program.report()
    folder.mkdir()
    report["runs"][0]["run_id"] = "RUN_ID"
    template = json.dumps(report, indent=2)
    for number in range(REPORTS):
        text = template.replace("RUN_ID", f"{number:032x}").replace("JOB_ID", str(number))
        text = text.replace("JOB_NAME", f"job {number % JOBS}").replace("HOST_NAME", f"node-{number % HOSTS}")
        (folder / f"{number}.json").write_text(text)
    ranked = json.loads(program.run("rank", folder, "--json").stdout)
    if (counted := sum(row["runs"] for row in ranked["jobs"])) != REPORTS:
        sys.exit(f"rank counted {counted} of {REPORTS} runs")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", type=Path, metavar="DIR", help="the source of another release")
    against = parser.parse_args().against
    if against and not (against / "ci_gpu").is_dir():
        parser.error(f"{against} has no folder ci_gpu")
    sources = [Path(__file__).parents[1], *filter(None, [against])]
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
        ]
        rank_s, *others_s = rank_times_s(folder / "reports", sources)
    rows.append(("rank", rank_s, RANK_BUDGET_S))
    rows += [("rank, against the other release", rank_s, other_s) for other_s in others_s]
    for command, seconds, budget_s in rows:
        print(f"{command}: {seconds:.2f} s (budget {budget_s:.2f} s)")
    return int(any(seconds >= budget_s for _, seconds, budget_s in rows))


if __name__ == "__main__":
    sys.exit(main())
