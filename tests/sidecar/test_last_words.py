"""The error that ends a log is blamed only as far as the job is seen to fail with it."""

import os
import shlex
import subprocess
import time

import pytest

from ci_gpu.model.records import Failure, Sample
from ci_gpu.sidecar.logs import LogSearch
from ci_gpu.system.procfs import read_or_empty as read
from tests.support.waiting import wait_for

OOM = "RuntimeError: CUDA out of memory."
LLAMA = "ggml: allocating 96.00 MiB on device 1: cudaMalloc failed: out of memory"
STEP = "python work.py\nfalse\n"


def traceback(path="/src/work.py", prefix=""):
    lines = [
        "Traceback (most recent call last):",
        f'  File "{path}", line 2, in <module>',
        "    train()",
        OOM,
    ]
    return "".join(f"{prefix}{line}\n" for line in lines)


CAUSE, IGNORED, GUESS = [], ["is_ignored"], ["is_guess"]
CAPTURED = "=== FAILURES ===\nE   ConnectionRefusedError: no\n--- Captured stderr call ---\n"
# The log, the job's command, its status, the log's age, and what is known of the error.
JOBS = [
    (traceback(), "python work.py", 1, 0, CAUSE),
    (traceback(), "bash -o pipefail -c 'python3 -u work.py 2>&1 | tee job.log'", 1, 0, CAUSE),
    (traceback(), "python -m work", 1, 0, CAUSE),
    (traceback(), "python driver.py work.py", 1, 0, GUESS),
    (traceback(), "sh -ec 'python work.py > job.log; grep -q passed job.log'", 1, 0, GUESS),
    (traceback(), "sh -c 'cd src; python work.py > job.log 2>&1'", 1, 0, CAUSE),
    (traceback(), "bash -eo pipefail -c 'python -m work | tee job.log; echo done'", 1, 60, GUESS),
    (traceback(), "sh -c 'python probe.py || true; python work.py || exit 7'", 7, 0, GUESS),
    (traceback(), "sh -c 'python work.py || true; false'", 1, 0, IGNORED),
    (traceback("<string>"), "sh -c 'python -c train; false'", 1, 0, IGNORED),
    (traceback(), "bash step", 1, 0, IGNORED),
    (traceback(), "bash -e step", 1, 0, GUESS),
    (traceback(), "python driver.py", 1, 0, GUESS),
    (traceback(), "", 1, 0, GUESS),
    (traceback(), "sh -c 'python work.py & ./client'", 1, 0, GUESS),
    (traceback(), 'sh -c "if ( \'"', 1, 0, GUESS),
    (traceback(), f"sh -c '{'python work.py;' * 2000} false'", 1, 0, GUESS),
    (traceback(), "python driver.py", 7, 0, IGNORED),
    (traceback(), "python driver.py", 1, 60, IGNORED),
    (traceback(prefix="[rank1]: "), "srun launch", 7, 60, CAUSE),
    (traceback(prefix="[rank1]: "), "sh -c 'torchrun work.py; false'", 1, 0, IGNORED),
    (CAPTURED + traceback(), "pytest", 1, 0, GUESS),
    (LLAMA, "sh -ec 'cd build; ./llama'", 1, 0, CAUSE),
    (LLAMA, "sh -c './llama || true; false'", 1, 0, GUESS),
    (LLAMA, "sh -c 'cd build; ./llama'", 134, 0, CAUSE),
]


@pytest.mark.parametrize(
    ("text", "command", "status", "age_s", "expected"), JOBS, ids=[row[1][:70] for row in JOBS]
)
def test_whether_the_job_failed_with_it(tmp_path, monkeypatch, text, command, status, age_s, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "step").write_text(STEP)
    search = LogSearch(["job.log"], shlex.split(command))
    (tmp_path / "job.log").write_text(text)
    ended_s = time.time() - age_s if age_s else time.time() + 3600  # however slow the machine is
    os.utime("job.log", (0, ended_s))
    (error,) = search.errors(pytest.fail, status)
    assert [key for key in ("may_be_caught", "is_ignored", "is_guess") if key in error] == expected


SLURM = {"SLURM_JOB_ID": "7", "SLURM_GTIDS": "0,1", "SLURMD_NODENAME": "node1"}
# Its words are more than a pipe holds, and one is not UTF-8.
SCRIPT = b"read _; cat work.py > job.log || true; false very-secret \xff"
LONG_COMMAND = ["sh", "-c", SCRIPT, *["very-secret" * 9000] * 3]


def pids_of(program):
    return {process.pid for process in program.processes()}


@pytest.mark.parametrize("variables", [{}, SLURM], ids=["its own sampler", "Slurm's shared sampler"])
def test_the_sampler_judges_by_any_command_and_passes_none_of_it_on(simulated, variables):
    (simulated.cwd / "work.py").write_text(traceback())
    as_task = ["sh", "-c", 'export SLURM_TASK_PID=$$; exec "$@"', "sh"]
    argv = [*as_task, "ci-gpu", "run", "--logs", "job.log", "--", *LONG_COMMAND]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    run = subprocess.Popen(argv, cwd=simulated.cwd, env=simulated.env | variables, **pipes)
    simulated.wait_for_record(Sample)
    job = wait_for(lambda: [pid for pid in pids_of(simulated) if read(pid, "comm") == b"sh\n"], "the job")
    assert simulated.probes()
    for pid in pids_of(simulated).difference([run.pid, *job]):
        assert b"very-secret" not in read(pid, "cmdline") + read(pid, "environ")
    stderr = run.communicate(b"\n")[1]
    assert (run.returncode, {error.is_ignored for error in simulated.records(Failure)}) == (1, {True}), stderr
    files = [path.read_bytes() for path in simulated.folder.rglob("*") if path.is_file()]
    assert b"very-secret" not in b"".join([*files, stderr])
