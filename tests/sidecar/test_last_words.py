"""The error that ends a log is blamed only as far as the job is seen to fail with it."""

import os
import shlex
import time

import pytest

from ci_gpu.sidecar.logs import LogSearch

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
    (traceback(), "python work.py", 1, 0, GUESS),
    (traceback(), "sh -c 'cd src; python work.py > job.log 2>&1'", 1, 0, GUESS),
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
    ("text", "command", "status", "age_s", "expected"), JOBS, ids=[row[1] for row in JOBS]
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
