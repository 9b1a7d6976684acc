import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from ci_gpu.model.records import End, Sample
from tests.faults.scene import JOB, has_ended
from tests.support.program import command_line, need_program
from tests.support.waiting import wait_for


def kill_sidecar(scene):
    scene.begin_sampling()
    scene.kill_sidecar()


def kill_sidecar_as_it_starts(latest_s, scene):
    scene.launch()
    time.sleep(scene.rng.uniform(0, latest_s))
    scene.kill_sidecar()
    scene.wait_for_the_job()


def kill_sidecar_as_the_driver_opens(scene):
    rule = scene.nvidia.hang("nvmlInit")
    scene.launch()
    wait_for(lambda: rule.hits)
    scene.kill_sidecar()
    scene.wait_for_the_job()


def kill_sidecar_in_its_last_flush(fault, latest_s, scene):
    scene.receiver.always = fault
    scene.begin_sampling()
    wait_for(lambda: scene.receiver.requests, "a request")
    scene.sidecar.terminate()
    time.sleep(scene.rng.uniform(0, latest_s))
    scene.kill_sidecar()


def kill_probe_as_it_starts(scene):
    rule = scene.nvidia.hang("nvmlInit")
    scene.launch()
    [probe] = wait_for(scene.sidecar.children)
    time.sleep(scene.rng.uniform(0, 0.2))
    probe.kill()
    rule.release()
    scene.wait_for_the_job()
    scene.program.wait_for_samples(2)


def kill_tool(scene):
    scene.use_the_tool()
    scene.begin_sampling()
    scene.program.wait_for_samples(10)  # by now one loop is left
    for process in scene.program.processes():
        if "-lms" in command_line(process):
            process.kill()
    scene.wait_for_gap("driver_error")
    scene.wait_for_recovery()


def kill_command(scene):
    scene.begin_sampling()
    [command] = [process for process in scene.program.processes() if command_line(process) == JOB]
    command.kill()
    scene.outcome = ("", 128 + signal.SIGKILL if scene.mode == "run" else -signal.SIGKILL)
    wait_for(lambda: has_ended(scene.sidecar), "the sidecar to end by itself")


def kill_run(scene):
    """The command goes on without it."""
    scene.begin_sampling()
    scene.job.kill()
    scene.outcome = ("input\n", -signal.SIGKILL)
    wait_for(lambda: has_ended(scene.sidecar), "the sidecar to end by itself")


def freeze_run(scene):
    scene.begin_sampling()
    scene.job.send_signal(signal.SIGSTOP)
    scene.program.wait_for_samples(5)
    scene.job.send_signal(signal.SIGCONT)


def cancel_a_stuck_start(scene):
    """The sidecar never gets as far as its directory, as on a dead network disk."""
    scene.launch()
    wait_for(lambda: "ci_gpu.sidecar.detached" in scene.sidecar.cmdline())
    scene.sidecar.suspend()
    wait_for(lambda: scene.sidecar.status() == "stopped")
    scene.job.terminate()
    scene.killed, scene.outcome = True, ("", 128 + signal.SIGTERM)
    yield
    scene.stdout = scene.stdout.removeprefix("started\n")


def kill_probe(scene):
    scene.begin_sampling()
    scene.program.probes()[0].kill()
    scene.wait_for_gap("crash")
    scene.wait_for_recovery()


def freeze(who, reason, scene):
    scene.begin_sampling()
    frozen = [scene.sidecar] * ("sidecar" in who) + scene.program.probes() * ("probe" in who)
    for process in frozen:
        process.suspend()
    if "sidecar" in who:
        time.sleep(scene.rng.choice([0.5, 3]))  # shorter or longer than a read may take
        for process in frozen:
            process.resume()
    scene.wait_for_gap(reason)
    scene.wait_for_recovery()


def two_sigterms(scene):
    scene.receiver.always = "silent"
    scene.begin_sampling()
    scene.sidecar.terminate()
    scene.program.wait_for_record(End)


def clock_step(scene):
    shim, step = scene.program.folder / "clock_step.so", scene.program.folder / "step"
    source = Path(__file__).with_name("clock_step.c")
    subprocess.run([need_program("gcc"), "-shared", "-fPIC", "-o", shim, source], check=True)
    scene.prefix = ["env", f"LD_PRELOAD={shim}", f"CLOCK_STEP_FILE={step}"]
    scene.begin_sampling()
    step.touch()
    times_ns = [sample.time_ns for sample in scene.program.wait_for_samples(5)]
    assert times_ns == sorted(times_ns)


def full_disk(frees_up, scene):
    scene.begin_sampling()
    size_bytes = (scene.program.recording / "run-0001.jsonl").stat().st_size
    scene.sidecar.rlimit(resource.RLIMIT_FSIZE, (size_bytes + 50, resource.RLIM_INFINITY))
    wait_for(lambda: len(scene.receiver.events()) > 2 * len(scene.program.records(Sample)) + 10)
    if frees_up:
        scene.sidecar.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        scene.wait_for_recovery()
    scene.recorded = frees_up
    yield
    assert scene.stderr.count("cannot write") == 1


def read_only_disk(scene):
    scene.program.env["CI_GPU_DIR"], scene.recorded = "/proc/recording", False
    scene.begin()
    wait_for(scene.receiver.events, "a batch")


def recording_removed(scene):
    scene.begin_sampling()
    shutil.rmtree(scene.program.recording, ignore_errors=True)
    scene.program.wait_for_samples(8)


def no_home(scene):
    del scene.program.env["HOME"]
    scene.begin_sampling()


def unprivileged_user(scene):
    if os.geteuid() == 0:  # any other user is one already
        # It may still read this Python and this checkout, wherever they are.
        rights = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        scene.prefix = [need_program("setpriv"), "--reuid=54321", "--regid=54321", "--clear-groups", *rights]
        for path in (scene.program.folder, scene.program.folder / "tmp", scene.nvidia.folder / "state"):
            os.chown(path, 54321, 54321)
    scene.begin_sampling()


def closed_stderr(scene):
    scene.prefix = ["sh", "-c", 'exec "$@" 2>&-', "sh"]
    scene.program.env["CI_GPU_METRICS"] = "perhaps"  # something to complain of
    scene.begin_sampling()


def unread_stderr(state, scene):
    """A pipe whose reader has gone, or has stopped reading."""
    spoil = {
        "broken": "os.close(r)",
        "full": "os.set_inheritable(r, True); os.write(w, bytes(fcntl.fcntl(w, fcntl.F_GETPIPE_SZ)))",
    }[state]
    script = f"import fcntl, os, sys; r, w = os.pipe(); {spoil}; os.dup2(w, 2)\n"
    script += "os.execv(sys.argv[1], sys.argv[1:])"
    scene.prefix = [sys.executable, "-c", script]
    scene.program.env["CI_GPU_METRICS"] = "perhaps"
    scene.begin_sampling()
