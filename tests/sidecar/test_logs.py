"""Only the end of what the job has logged is searched, and no line of it is kept."""

import os
import time

import pytest

from ci_gpu.model.records import Failure
from ci_gpu.settings.parsers import parse_patterns
from ci_gpu.sidecar.logs import LogSearch, errors_in_new_logs
from tests.support.waiting import wait_for

HANG = "HW Exception by GPU node-2 reason :GPU Hang very-secret\n"
QUIET = "step done\n"
NO_CAUSE = ["unrecognized"]


def kinds(errors):
    return [error["failure"] for error in errors]


@pytest.mark.parametrize(
    ("before", "mode", "during", "expected"),
    [
        (None, "w", HANG, ["gpu_hang"]),
        (HANG, "a", "", []),
        (HANG, "a", QUIET, NO_CAUSE),
        (QUIET, "a", HANG, ["gpu_hang"]),
        (QUIET * 100, "w", HANG, ["gpu_hang"]),
        (QUIET, "w", HANG + QUIET, ["gpu_hang"]),
        (HANG, "w", HANG, ["gpu_hang"]),
        (None, "w", HANG + ("x" * 100_000 + "\n") * 11, NO_CAUSE),
    ],
    ids=["new", "old", "old with more", "appended", "shorter", "longer", "the same again", "beyond the tail"],
)
def test_only_what_the_job_wrote_counts(tmp_path, before, mode, during, expected):
    log = tmp_path / "job.log"
    if before:
        log.write_text(before)
        os.utime(log, (1, 1))
    search = LogSearch([f"{tmp_path}/*.log"])
    with log.open(mode) as file:
        file.write(during)
    assert kinds(search.errors(pytest.fail)) == expected


@pytest.mark.parametrize(
    ("status", "age_s", "is_followed", "is_cause"),
    [
        (1, 0, False, True),
        (124, 0, False, False),
        (None, 0, False, False),
        (1, 60, False, False),
        (1, 0, True, False),
    ],
    ids=["its last words", "a timeout", "no status", "long before the end", "another log went on"],
)
def test_a_bare_last_line_is_a_cause_if_the_job_failed_on_it(tmp_path, status, age_s, is_followed, is_cause):
    search = LogSearch([f"{tmp_path}/*.log"])
    log = tmp_path / "job.log"
    log.write_text(f"{QUIET}error at a.cu:12 code=2(cudaErrorMemoryAllocation)\n")
    os.utime(log, (0, time.time() - age_s - 0.1))
    if is_followed:
        (tmp_path / "next.log").write_text(QUIET)
    (error,) = search.errors(pytest.fail, status)
    assert ("may_be_caught" not in error) == is_cause


def test_patterns_take_lists_and_folders_with_brackets_and_never_a_pipe(tmp_path, monkeypatch):
    folder = tmp_path / "job[1]"
    (folder / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(folder)
    search = LogSearch(parse_patterns("none.txt, **/*.log\n"))
    os.mkfifo(folder / "pipe.log")
    warnings = []
    assert search.errors(warnings.append) == []
    assert warnings == ["no file matches --logs, so no log was searched"]
    (folder / "a" / "b" / "rank.log").write_bytes(b"\xff\n" + HANG.encode())
    assert kinds(search.errors(pytest.fail)) == ["gpu_hang"]


def test_a_log_that_is_named_only_at_the_end_must_be_of_this_job(tmp_path):
    log = tmp_path / "job.log"
    log.write_text(HANG)
    assert kinds(errors_in_new_logs([str(log)], 0, pytest.fail)) == ["gpu_hang"]
    assert errors_in_new_logs([str(log)], time.time_ns() + 10**9, pytest.fail) == []


def write_log(status):
    return ("sh", "-c", f"echo '{HANG}' >> job.log; exit {status}")


def assert_gpu_hang(program):
    verdict = program.report()["verdict"]
    assert (verdict["cause"], verdict["kind"], verdict["retry"]) == ("node_fault", "gpu_hang", True)


def test_run_searches_after_a_failure_and_keeps_no_line(simulated, receiver):
    flags = ("--logs", "*.log", "--exit-on-node-fault", "75", "--endpoint", receiver.url)
    done = simulated.run("run", *flags, "--", *write_log(134), status=75)
    assert_gpu_hang(simulated)
    simulated.run("flush", "--endpoint", receiver.url)  # on a busy machine, the last export runs out of time
    assert receiver.spans("ci.gpu.job")[0].attributes["ci.gpu.verdict.kind"] == "gpu_hang"
    files = [path.read_bytes() for path in simulated.recording.rglob("*") if path.is_file()]
    assert "very-secret" not in f"{files}{receiver.requests}{done.stderr}"


def test_run_reads_no_log_of_a_job_that_passed(simulated):
    simulated.run("run", "--logs", "*.log", "--", *write_log(0))
    assert simulated.records(Failure) == []


@pytest.mark.parametrize("named_by", ["start", "run", "stop", "Buildkite"])
def test_a_sampler_of_the_whole_job_gets_the_logs_from_any_command(simulated, named_by):
    def flags(command):
        return (command, "--logs", "job.log") if command == named_by else (command,)

    if named_by == "Buildkite":
        (simulated.cwd / "job.log").touch()
        simulated.env["BUILDKITE_JOB_LOG_TMPFILE"] = str(simulated.cwd / "job.log")
    simulated.run(*flags("start"))
    wait_for(simulated.records)
    simulated.run(*flags("run"), "--", *write_log(1), status=1)
    simulated.run(*flags("stop"), "--exit-status", "1", "--quiet")
    assert_gpu_hang(simulated)


def test_a_log_without_a_time_of_creation_is_not_searched(tmp_path, monkeypatch):
    log = tmp_path / "job.log"
    log.write_text(HANG)
    monkeypatch.setattr("ctypes.CDLL", lambda _: None)  # a C library without statx
    warnings = []
    assert errors_in_new_logs([str(log)], 0, warnings.append) == []
    assert "may be older than the job" in warnings[0]
