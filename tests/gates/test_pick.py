import json
import os
import signal
import stat
import subprocess
import sys
import tempfile

import psutil
import pytest

from ci_gpu.gates.holds import Holds
from ci_gpu.model.units import GIB
from ci_gpu.recording.locks import is_locked
from tests.support.recordings import gpu
from tests.support.waiting import wait_for

SHOW_AND_STAY = ("sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES $$"; exec sleep 100')


def hold(program, *command, count=1):
    """Returns the pick, and the mask and pid that its command printed."""
    pick = program.start("pick", "--count", count, "--", *(command or SHOW_AND_STAY))
    mask, pid = pick.stdout.readline().split()
    return pick, mask, int(pid)


def wait_until_free(locks):
    wait_for(lambda: not any(is_locked(str(path)) for path in locks.iterdir()), "the hold's end")


def test_it_prints_the_mask(program, nvidia):
    gpus = [nvidia.add_gpu(memory_used_bytes=used * GIB) for used in (40, 2, 1)]
    mask = f"{gpus[2].uuid},{gpus[1].uuid}"
    assert program.run("pick", "--count", "2").stdout == f"{mask}\n"
    answer = json.loads(program.run("pick", "--count", "2", "--json").stdout)
    assert (answer["variable"], answer["mask"]) == ("CUDA_VISIBLE_DEVICES", mask)
    assert [device["index"] for device in answer["devices"]] == [2, 1]


def test_a_refusal_names_what_is_in_the_way_and_runs_nothing(program, nvidia):
    nvidia.add_gpu().hold(70 * GIB)
    done = program.run("pick", "--count", "1", "--free", "20GiB", "--", "echo", "ran", status=1)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert "GPU 0 has 9.2 GiB free" in done.stderr
    assert f"pid {os.getpid()}" in done.stderr


@pytest.mark.parametrize(
    "variables", [{"CUDA_VISIBLE_DEVICES": "2,1"}, {"CI_GPU_DEVICES": "1,2"}, {"CI_GPU_ALL_DEVICES": "1"}]
)
def test_a_ci_gpu_inside_sees_only_the_chosen(program, nvidia, variables):
    gpus = [nvidia.add_gpu(memory_used_bytes=used * GIB) for used in (9, 1, 5)]
    inside = (sys.executable, "-m", "ci_gpu", "devices", "--json")
    done = program.run("pick", "--count", "1", "--json", "--", *inside, **variables)
    assert [device["uuid"] for device in json.loads(done.stdout)["devices"]] == [gpus[1].uuid]


@pytest.mark.parametrize(
    ("command", "status"),
    [(("sh", "-c", "exit 7"), 7), (("sh", "-c", "kill -9 $$"), 137), (("no-such-program",), 127)],
)
def test_it_ends_with_the_commands_status(simulated, command, status):
    assert simulated.run("pick", "--count", "2", "--", *command, status=status).stdout == ""
    assert not simulated.processes()


def test_a_hold_lasts_until_the_command_ends_and_the_driver_is_let_go(program, nvidia):
    uuids = {gpu.uuid for gpu in nvidia.add_gpus(2)}
    pick, mask, _ = hold(program)
    assert not program.probes()
    assert {mask, program.run("pick", "--count", "1").stdout.strip()} == uuids
    assert "held by another pick" in program.run("pick", "--count", "2", status=1).stderr
    program.stop(pick, status=143)
    program.run("pick", "--count", "2")


def test_a_daemon_that_the_command_leaves_holds_nothing(simulated):
    simulated.run("pick", "--count", "2", "--", "sh", "-c", "sleep 100 >/dev/null 2>&1 &")
    simulated.run("pick", "--count", "2")


@pytest.mark.parametrize(
    "script",
    [
        "import os, time; os.closerange(3, 999); print('-', os.getpid(), flush=True); time.sleep(100)",
        "import os, time; os.fork() and print('-', os.getpid(), flush=True); time.sleep(100)",
    ],
    ids=["closes its descriptors", "leaves a child"],
)
def test_the_hold_follows_the_command_after_pick_is_killed(simulated, locks, script):
    pick, _, pid = hold(simulated, sys.executable, "-c", script, count=2)
    wait_for(lambda: len(psutil.Process(pick.pid).children()) == 3, "the keeper")
    pick.kill()
    pick.wait()
    simulated.run("pick", "--count", "1", status=1)
    os.kill(pid, signal.SIGKILL)
    wait_until_free(locks)


def test_the_hold_outlasts_every_process_of_ci_gpus(program, nvidia, locks):
    nvidia.add_gpu()
    pick, _, pid = hold(program)
    keeper = wait_for(lambda: [c for c in psutil.Process(pick.pid).children() if c.pid != pid], "the keeper")
    pick.kill()
    keeper[0].kill()
    program.run("pick", "--count", "1", status=1)
    os.kill(pid, signal.SIGKILL)
    wait_until_free(locks)


def test_picks_at_the_same_moment_share_out_the_devices(program, nvidia):
    uuids = sorted(gpu.uuid for gpu in nvidia.add_gpus(6))
    picks = [program.start("pick", "--count", "2", "--", *SHOW_AND_STAY) for _ in range(4)]
    masks = [pick.stdout.readline().partition(" ")[0] for pick in picks]
    assert sorted(",".join(filter(None, masks)).split(",")) == uuids
    program.finish(picks[masks.index("")], status=1)


def test_picks_inside_a_picks_command_share_out_its_devices(program, nvidia):
    uuids = sorted(gpu.uuid for gpu in nvidia.add_gpus(2))
    inside = (sys.executable, "-m", "ci_gpu", "pick", "--count", "1", "--", *SHOW_AND_STAY)
    thrice = ("sh", "-c", 'for _ in 1 2 3; do ("$@" || echo "refused:$? -") & done; wait', "sh", *inside)
    outer = program.start("pick", "--count", "2", "--", *thrice)
    assert sorted(outer.stdout.readline().split()[0] for _ in range(3)) == [*uuids, "refused:1"]


def test_slices_are_chosen_by_their_own_memory_and_utilization(program, nvidia):
    card = nvidia.add_gpu()
    slices = [card.add_slice(utilization=percent) for percent in (0, 90, 0)]
    slices[0].hold(GIB)
    done = program.run("pick", "--count", "2", "--max-utilization", "5")
    assert done.stdout == f"{slices[2].uuid},{slices[0].uuid}\n"
    assert slices[2].uuid in done.stderr


def test_devices_that_share_memory_are_held_together(locks):
    twins = [gpu(index, memory_pool="GPU-9/1") for index in range(2)]
    with Holds(str(locks), {}) as first, Holds(str(locks), {}) as second:
        with first.taking_turn(twins):
            first.keep_only(twins[:1])
        with second.taking_turn(twins) as held:
            assert held == {"GPU-0", "GPU-1"}


def test_the_locks_serve_every_user_whatever_the_umask(simulated, locks):
    simulated.run("pick", "--count", "1", umask=0o077)
    assert stat.S_IMODE(locks.stat().st_mode) == 0o1777
    assert {stat.S_IMODE(path.stat().st_mode) for path in locks.iterdir()} == {0o644}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_sees_a_hold_and_takes_the_rest():
    script = """if True:
        import os, sys
        from ci_gpu.gates.holds import Holds
        from ci_gpu.model.records import Device
        os.setuid(65534)
        devices = [Device(f"GPU-{n}", n, "", "", "") for n in range(3)]
        with Holds(sys.argv[1], {}).taking_turn(devices) as held:
            print(*held)
    """
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Holds(f"{folder}/locks", {}) as holds:
        os.chmod(folder, 0o755)
        with holds.taking_turn([gpu(0), gpu(1)]):
            holds.keep_only([gpu(1)])
        assert subprocess.check_output([sys.executable, "-c", script, f"{folder}/locks"]) == b"GPU-1\n"


@pytest.mark.parametrize("link", ["locks", "locks/SIM-00000000.lock"])
def test_no_link_is_followed(simulated, link):
    target = simulated.folder / "target"
    target.mkdir()
    (simulated.folder / link).parent.mkdir(exist_ok=True)
    (simulated.folder / link).symlink_to(target if link == "locks" else target / "file")
    assert "symbolic link" in simulated.run("pick", "--count", "1", status=3).stderr
    assert not list(target.iterdir())


@pytest.mark.parametrize("flags", ["", "--count 0", "--count 1 --balance 2", "--count 1 --free 40"])
def test_bad_usage(program, flags):
    assert program.run("pick", *flags.split(), status=2).stderr


def test_an_empty_command_is_bad_usage(simulated):
    done = simulated.run("pick", "--count", "1", "--", status=2)
    assert (done.stdout, "give a command" in done.stderr) == ("", True)
