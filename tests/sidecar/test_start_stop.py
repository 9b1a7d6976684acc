import os
import shutil
import subprocess
from pathlib import Path

import pytest

from ci_gpu.model.records import End, Gap, Mark, Sample
from ci_gpu.sidecar.location import default_root
from tests.support.waiting import wait_for


def test_both_can_be_repeated(simulated):
    starts = [simulated.start("start") for _ in range(3)]
    assert {simulated.finish(start).stdout for start in starts} == {f"{simulated.recording}\n"}
    simulated.wait_for_samples()
    for _ in range(2):
        done = simulated.run("stop", "--exit-status", "3")
        assert (done.stdout, "Simulated GPU" in done.stderr) == ("", True)
    assert [(end.reason, end.exit_status) for end in simulated.records(End)] == [("stop", 3)]
    simulated.wait_for_no_process()
    assert {path.stat().st_mode & 0o077 for path in simulated.recording.rglob("*")} == {0}


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_shell_finds_its_own_sampler_which_ends_with_it(simulated, shell):
    del simulated.env["CI_GPU_DIR"]
    script = 'd=$(ci-gpu start 2>/dev/null; :); ci-gpu mark --strict "unit tests" && echo "$d"'
    jobs = [subprocess.Popen([shell, "-c", script], env=simulated.env, stdout=subprocess.PIPE) for _ in "ab"]
    directories = {job.communicate()[0].decode().strip() for job in jobs}
    simulated.wait_for_no_process()
    assert [[phase["name"] for phase in simulated.report(d)["phases"]] for d in directories] == [
        ["unit tests"]
    ] * 2


def test_stop_finds_a_sampler_that_watches_another_process(simulated):
    del simulated.env["CI_GPU_DIR"]
    job = subprocess.Popen(["sleep", "100"], env=simulated.env)
    directory = simulated.run("start", "--pid", job.pid).stdout.strip()
    simulated.run("stop")
    assert simulated.report(directory)["state"] == "ended"


def test_stop_says_that_the_sampler_died_and_shows_what_it_recorded(simulated):
    simulated.run("start")
    simulated.wait_for_samples()
    simulated.close()
    simulated.wait_for_no_process()
    stderr = simulated.run("stop").stderr
    assert "the sampler died" in stderr
    assert "Simulated GPU" in stderr


@pytest.mark.parametrize("command", [["stop"], ["mark", "build"]], ids=["stop", "mark"])
def test_without_a_sampler_it_is_one_line(program, command):
    assert len(program.run(*command).stderr.splitlines()) == 1
    program.run(*command, "--strict", status=1)


def test_start_says_that_there_is_no_gpu(program):
    assert "no accelerator driver" in program.run("start", "--strict", status=1).stderr


def test_a_sampler_without_a_disk_can_be_stopped_and_has_exported(simulated, receiver):
    simulated.env |= {"CI_GPU_DIR": "/proc/nowhere", "CI_GPU_ENDPOINT": receiver.url}
    simulated.run("start", CI_GPU_BATCH_INTERVAL="0.2")
    wait_for(receiver.events, "a batch")
    simulated.run("stop")
    assert len(receiver.spans("ci.gpu.job")) == 1


def test_a_removed_recording_is_put_back_and_can_be_stopped(simulated):
    simulated.run("start")
    before = simulated.wait_for_samples(2)
    shutil.rmtree(simulated.recording, ignore_errors=True)
    wait_for((simulated.recording / "private/inbox" / "wake").exists)
    simulated.run("stop")
    assert simulated.records(Sample)[: len(before)] == before
    assert simulated.records(End)[0].reason == "stop"


@pytest.mark.parametrize("flags", [["--quiet"], []], ids=["quiet", "with a summary"])
def test_a_name_that_is_no_text_or_too_long_is_kept_as_far_as_can_be(simulated, flags):
    simulated.run("start")
    simulated.run("mark", os.fsdecode(b"caf\xe9") + "x" * 3000)
    assert simulated.wait_for_record(Mark, lambda mark: mark.kind == "phase").name == "caf?" + "x" * 1996
    simulated.wait_for_samples()
    assert simulated.run("stop", *flags).stderr.count("cut at 2000 characters") == 1


def test_pause_lets_go_of_the_driver_until_the_command_ends_or_it_is_killed(program, nvidia):
    nvidia.add_gpu()
    program.run("start")
    program.wait_for_samples()
    pause = program.start("pause", "--", "sh", "-c", "echo paused; cat", stdin=subprocess.PIPE)
    pause.stdout.readline()
    assert (program.probes(), nvidia.calls("nvmlShutdown")) == ([], 1)
    program.run("pause", "--", "sh", "-c", "exit 6", status=6)  # one inside another does not end it
    calls, gaps = nvidia.calls(), len(program.records(Gap))
    wait_for(lambda: len(program.records(Gap)) > gaps + 4)
    assert nvidia.calls() == calls
    assert "paused" in {gap.reason for gap in program.records(Gap)[gaps:]}
    pause.kill()
    program.wait_for_samples(2)


def test_a_default_folder_that_is_not_private_is_passed_over(tmp_path):
    (tmp_path / f"ci-gpu-{os.geteuid()}").symlink_to(tmp_path)
    root = Path(default_root({"TMPDIR": str(tmp_path)}))
    assert (root.name, root.stat().st_mode & 0o777) == (f"ci-gpu-{os.geteuid()}-1", 0o700)
