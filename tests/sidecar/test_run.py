import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from ci_gpu.model.records import End, Mark, RunStart, Sample
from ci_gpu.recording import inbox
from tests.support.program import command_line
from tests.support.waiting import wait_for

INHERITANCE = "env -u CI_GPU_DIR | sort; grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; cat"


def test_the_command_inherits_what_it_would_without_ci_gpu(simulated):
    del simulated.env["LANG"]  # in the C locale Python adds a variable of its own
    extra, command = os.open(os.devnull, os.O_RDONLY), ["sh", "-c", INHERITANCE + "; exit 7"]
    alone = subprocess.run(
        command,
        env=simulated.env,
        cwd=simulated.cwd,
        input="in",
        capture_output=True,
        text=True,
        pass_fds=[extra],
    )
    wrapped = simulated.start("run", "--", *command, stdin=subprocess.PIPE, pass_fds=[extra])
    stdout, stderr = wrapped.communicate("in")
    assert (stdout, wrapped.returncode) == (alone.stdout, 7)
    assert "Simulated GPU" in stderr
    assert simulated.records(End)[0].exit_status == 7
    assert (simulated.processes(), list(simulated.cwd.iterdir())) == ([], [])


@pytest.mark.usefixtures("cold")
def test_a_sample_precedes_the_command(simulated):
    simulated.run("run", "true")
    [began] = simulated.records(Mark)
    assert began.kind == "began"
    assert simulated.records(Sample)[0].time_ns < began.time_ns


@pytest.mark.parametrize(
    ("trap", "status"), [("", 128 + signal.SIGTERM), ("trap 'exit 5' TERM;", 5)], ids=["dies", "traps"]
)
def test_signals_are_forwarded(simulated, trap, status):
    job = simulated.start("run", "--", "sh", "-c", trap + "echo ready; while :; do sleep 0.05; done")
    job.stdout.readline()
    simulated.stop(job, status)
    assert simulated.records(End)[0].exit_status == status


def test_ctrl_c_reaches_the_command_once(simulated):
    count = (
        "import signal as s;s.pthread_sigmask(s.SIG_BLOCK,{2,10});print('ready',flush=True)\n"
        "while (got:=s.sigwaitinfo({2,10})).si_signo==2: print('from',got.si_pid,flush=True)"
    )
    terminal, follower = pty.openpty()
    options = {
        "start_new_session": True,
        "preexec_fn": lambda: os.close(os.open(os.ttyname(follower), os.O_RDWR)),
    }
    job = simulated.start("run", "--", sys.executable, "-c", count, **options)
    job.stdout.readline()
    os.write(terminal, b"\x03")
    assert job.stdout.readline() == "from 0\n"
    job.send_signal(signal.SIGUSR1)
    assert job.stdout.read() == ""
    simulated.finish(job)


@pytest.mark.parametrize(("mode", "status"), [(None, 127), (0o644, 126), (0o755, 4)])
def test_a_command_starts_or_fails_as_in_a_shell(program, mode, status):
    script = program.cwd / "script"
    if mode:
        script.write_text("exit 4\n")
        script.chmod(mode)
    assert ("cannot run" in program.run("run", "--", script, status=status).stderr) == (status != 4)


def test_with_no_gpu_it_says_one_line_and_runs_the_command(program):
    done = program.run("run", "--", "echo", "hello")
    assert (done.stdout, len(done.stderr.splitlines())) == ("hello\n", 1)
    program.run("run", "--strict", "--", "true", status=1)
    program.run("run", "--strict", "--", "sh", "-c", "exit 9", status=9)


def test_without_a_disk_it_still_prints_the_summary(simulated):
    stderr = simulated.run("run", "--", "true", CI_GPU_DIR="/proc/nowhere").stderr
    assert "cannot write /proc/nowhere" in stderr
    assert "Simulated GPU" in stderr


@pytest.mark.parametrize("directory", [{}, {"CI_GPU_DIR": None}], ids=["named", "default"])
def test_inside_a_sampled_job_it_joins_as_a_phase(simulated, directory):
    script = "ci-gpu run --name inner -- sleep 0.1; ci-gpu mark after"
    simulated.run("run", "--", "sh", "-c", script, **directory)
    report = simulated.report(**directory)
    assert ([phase["name"] for phase in report["phases"]], len(report["runs"])) == (["inner", "after"], 1)


def joined_runs(program, count):
    """Each lasts until its stdin is closed. The first has the sampler."""
    jobs = []
    for number in range(1, count + 1):
        jobs.append(program.start("run", "--", "cat", stdin=subprocess.PIPE))
        wait_for(lambda wanted=number: len(program.records(Mark)) == wanted)
    return jobs


def test_commands_that_outlive_the_one_they_joined_are_still_sampled(simulated):
    first, *others = joined_runs(simulated, 3)
    simulated.finish(first)
    simulated.wait_for_samples(3)
    assert len(simulated.records(RunStart)) == 2
    for job in others:
        simulated.finish(job)
    assert [end.exit_status for end in simulated.records(End)] == [0] * len(simulated.records(RunStart))
    simulated.wait_for_no_process()


def test_a_sampler_that_was_stopped_is_not_started_again(simulated):
    jobs = joined_runs(simulated, 2)
    simulated.run("stop")
    simulated.run("run", "sleep", "1", CI_GPU_DIR=simulated.folder / "other")  # several of the relay's looks
    for job in jobs:
        simulated.finish(job)
    assert len(simulated.records(RunStart)) == 1


def test_runs_in_one_directory_are_segments_with_their_own_parents(simulated):
    for digit in "12":
        simulated.run("run", "true", TRACEPARENT=f"00-{digit * 32}-{digit * 16}-00")
    assert [run.parent.span_id for run in simulated.records(RunStart)] == ["1" * 16, "2" * 16]


def test_the_sampler_ends_when_run_is_killed(simulated):
    job = simulated.start("run", "--", "cat", stdin=subprocess.PIPE)
    wait_for(lambda: ["cat"] in map(command_line, simulated.processes()), "the command")
    job.kill()
    wait_for(lambda: list(map(command_line, simulated.processes())) == [["cat"]])
    assert simulated.records(End)[0].exit_status is None


def test_the_stall_command_runs_once(program, nvidia):
    gpu = nvidia.add_gpu()
    log = program.folder / "stalls"
    options = ["--stall-after", "0.3", "--on-stall", f"echo $CI_GPU_WATCHED_PID | tee -a {log}"]
    job = program.start("run", *options, "--", "cat", stdin=subprocess.PIPE)
    program.wait_for_record(Mark)
    gpu.hold(8 << 30, pid=job.pid)
    wait_for(log.exists, "the stall command")
    program.wait_for_samples(8)
    assert program.finish(job).stdout == ""
    assert json.loads(log.read_text()) == job.pid


@pytest.mark.parametrize("holder_survives", [True, False])
def test_memory_that_outlives_the_command_is_noticed(program, nvidia, holder_survives):
    gpu = nvidia.add_gpu()
    job = program.start("run", "--", "sh", "-c", "sleep 99 >&- 2>&- & echo $$ $!; cat", stdin=subprocess.PIPE)
    gpu.hold(8 << 30, pid=int(job.stdout.readline().split()[holder_survives]))
    program.wait_for_samples(2)
    assert ("memory_left_behind" in program.finish(job).stderr) == holder_survives


def test_under_strict_an_unknown_source_keeps_the_command_from_running(program):
    done = program.run("run", "--strict", "--source", "nvidia", "--", "echo", "ran", status=2)
    assert (done.stdout, bool(re.search("the sources are .*nvml, ", done.stderr))) == ("", True)


def test_a_named_device_that_is_not_there_is_told_of(program, nvidia):
    nvidia.add_gpus(2)
    assert "entry 2 of CI_GPU_DEVICES" in program.run("run", "true", CI_GPU_DEVICES="0,7").stderr
    assert [device["index"] for device in program.report()["devices"]] == [0]


@pytest.mark.parametrize("start", [["ci-gpu"], [sys.executable, "-m", "ci_gpu"]], ids=["script", "module"])
def test_the_jobs_modules_do_not_replace_those_of_ci_gpu(simulated, start):
    for name in ("json", "argparse", "pickle", "rich"):
        (simulated.cwd / f"{name}.py").write_text("raise SystemExit(9)")
    env = simulated.env | {"PYTHONPATH": "."}
    command = [*start, "run", "--", "sh", "-c", "echo $PYTHONPATH"]
    done = subprocess.run(command, env=env, cwd=simulated.cwd, capture_output=True, text=True)
    assert (done.returncode, done.stdout, "SIMULATED" in done.stderr) == (0, ".\n", True)


def test_a_huge_name_is_cut_and_not_dropped(simulated):
    job = simulated.start("run", "--", "cat", stdin=subprocess.PIPE)
    simulated.wait_for_record(Mark)
    inbox.send(str(simulated.recording), "phase", name="x" * (2 << 20))
    assert "was cut at 2000 characters" in simulated.finish(job).stderr
    assert [phase["name"] for phase in simulated.report()["phases"]] == ["x" * 2000]
