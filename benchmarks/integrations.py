"""How long the Action and the Buildkite hooks hold up a job, through the launcher with a warm cache.

Run it as `python -m benchmarks.integrations`. The runner, the agent and the 8 GPUs are stand-ins.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.ci.buildkite.agent import Job
from tests.ci.github.runner import Runner
from tests.ci.launcher.checkout import copy_checkout, fill_cache
from tests.support.nvidia import Nvidia
from tests.support.program import Program
from tests.support.receiver import Receiver

ROUNDS = 5
JOB_S = 2
LIMIT_S = 1.0


def timed(times_s, function, *args, **options):
    began = time.perf_counter()
    result = function(*args, **options)
    times_s.append(time.perf_counter() - began)
    return result


def measure(program, checkout, endpoint):
    times_s = defaultdict(list)
    for number in range(ROUNDS):
        name = f"{number}-{bool(endpoint)}"
        runner = Runner(program, checkout, RUNNER_TRACKING_ID=name)
        main = timed(times_s["Action, start"], runner.main, endpoint=endpoint)
        time.sleep(JOB_S)
        assert "H100" in timed(times_s["Action, stop"], runner.post, main).summary

        job = Job(program, checkout / "buildkite-hooks/hooks", job_id=name)
        timed(times_s["Buildkite, start"], job.begin, endpoint=endpoint)
        time.sleep(JOB_S)
        timed(times_s["Buildkite, stop"], job.end)
        assert "H100" in job.calls("annotate")[0]
    return times_s


def main():
    with tempfile.TemporaryDirectory() as folder, Receiver() as receiver:
        program = Program(Path(folder, "job"))
        checkout = copy_checkout(Path(folder, "ci-gpu"))
        program.env |= {"PATH": f"{program.bin}:/usr/bin:/bin", "CI_GPU_INTERVAL": "1"}
        program.env["CI_GPU_CACHE_DIR"] = str(fill_cache(checkout))
        nvidia = Nvidia(program.folder / "nvidia")
        nvidia.install(program.env)
        for _ in range(8):
            nvidia.add_gpu(utilization=50)
        medians_s = []
        with contextlib.closing(program):
            for label, endpoint in (("no endpoint", ""), ("exporting", receiver.url)):
                for step, times_s in measure(program, checkout, endpoint).items():
                    medians_s.append(statistics.median(times_s))
                    print(f"{step:<17} {label:<12} median {medians_s[-1]:.2f} s, most {max(times_s):.2f} s")
        assert receiver.events()
    return max(medians_s) >= LIMIT_S


if __name__ == "__main__":
    sys.exit(main())
