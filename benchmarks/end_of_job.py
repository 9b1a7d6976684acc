"""Times the summary that a one-hour job with 5,000 tests and a baseline waits for. Exits 1 if it takes 1 s.

    python -m benchmarks.end_of_job [--keep DIR]

The time is that of the whole `ci-gpu stop`, after the sampler has exited, and is the median of five. The
recording is made up like that of `long_report --peak-reads`, with 8 GPUs. The baseline has three runs.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.long_report import records, write_recording

BUDGET_S = 1
DURATION_S = 3600
TESTS = 5000
BASELINE_RUNS = 3


def ci_gpu(*args: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "ci_gpu", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def write_job(folder: Path) -> None:
    """Writes a recording, and a baseline of earlier runs with the same figures."""
    write_recording(folder / "recording", records(peak_reads=True, tests=TESTS, duration_s=DURATION_S))
    report = json.loads(ci_gpu("report", folder / "recording", "--format", "json").stdout)
    for number in range(1, BASELINE_RUNS + 1):
        job = report["job"] | {"build_id": str(number), "start": f"2025-12-{number:02}T00:00:00Z"}
        runs = [report["runs"][0] | {"run_id": f"{number:032x}", "job": job}]
        (folder / f"{number}.json").write_text(json.dumps(report | {"job": job, "runs": runs}))
    ci_gpu("baseline", "add", "--strict", folder / "baseline", *sorted(folder.glob("*.json")))


def stop_s(folder: Path) -> float:
    began_s = time.monotonic()
    summary = ci_gpu("stop", "--dir", folder / "recording", "--baseline", folder / "baseline").stderr
    duration_s = time.monotonic() - began_s
    if f"{BASELINE_RUNS} runs" not in summary:
        sys.exit(f"the summary has no comparison with the baseline:\n{summary}")
    return duration_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the job's files here, and reuse them")
    kept = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        folder = kept or Path(scratch)
        if not (folder / "baseline").exists():
            write_job(folder)
        median_s = statistics.median(stop_s(folder) for _ in range(5))
    print(f"stop, with the summary: {median_s:.2f} s (budget {BUDGET_S} s)")
    return int(median_s >= BUDGET_S)


if __name__ == "__main__":
    sys.exit(main())
