"""The API inside a program of its own, whose environment and leftovers the test controls."""

import re
import subprocess
import sys
import textwrap

import pytest

import ci_gpu
from ci_gpu.model.records import End, RunStart
from ci_gpu.model.units import GIB
from tests.support.program import ROOT
from tests.support.recordings import Recording

PRELUDE = """
import os, signal, sys, threading, time
import ci_gpu

def more_samples(run, count=2):
    wanted = sum(device.samples for device in run.devices[:1]) + count
    while sum(device.samples for device in run.devices[:1]) < wanted:
        time.sleep(0.05)
"""


def python(program, script, status=0, **variables):
    env = {name: value for name, value in (program.env | variables).items() if value is not None}
    command = [sys.executable, "-W", "error", "-c", PRELUDE + textwrap.dedent(script)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return program.finish(subprocess.Popen(command, env=env, cwd=program.cwd, **pipes), status)


def test_the_import_is_light(program):
    done = python(program, "print(sorted(name for name in sys.modules if name.startswith('ci_gpu')))")
    assert done.stdout == "['ci_gpu', 'ci_gpu.version']\n"


def test_the_public_names():
    assert all(getattr(ci_gpu, name) for name in dir(ci_gpu))
    assert not hasattr(ci_gpu, "SnapshotReader")


def test_snapshot(program, nvidia):
    gpus = nvidia.add_gpus(3, utilization=0, memory_used_bytes=GIB)
    nvidia.unsupport("nvmlDeviceGetPowerUsage")
    script = "print([(d.uuid, d.utilization, d.memory_used_bytes, d.power_w) for d in ci_gpu.snapshot()])"
    done = python(program, script, CUDA_VISIBLE_DEVICES=gpus[1].uuid)
    assert done.stdout == f"{[(gpus[1].uuid, 0, GIB, None)]}\n"


def test_record_gives_the_blocks_figures_and_phases(program, nvidia):
    nvidia.add_gpu(utilization=10)
    Recording().samples([99] * 5, 70).end().write(
        program.recording
    )  # an earlier run, which is not the block's
    script = """
        from tests.support.nvidia import Nvidia
        with ci_gpu.record() as run:
            more_samples(run, 1)
            run.mark("fit")
            Nvidia.attach().gpus[0].set(utilization=80, memory_used_bytes=1 << 30)
            more_samples(run, 3)
        [device], [phase] = run.devices, run.phases
        assert device.utilization.min == 10 < device.utilization.mean < 80 == device.utilization.max
        assert (phase.name, phase.memory_peak_bytes, device.memory_peak_bytes) == ("fit", 1 << 30, 1 << 30)
        assert (run.report()["state"], run.path, run.simulated) == ("ended", os.environ["CI_GPU_DIR"], False)
    """
    assert python(program, script).stderr == ""


def test_marks_just_before_the_end_are_kept_and_a_number_is_a_name(simulated):
    script = """
        with ci_gpu.record() as run:
            for epoch in range(3):
                run.mark(epoch)
        print([phase.name for phase in run.phases])
    """
    assert python(simulated, script).stdout == "['0', '1', '2']\n"


def test_the_program_is_not_disturbed(simulated):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        many = [os.dup(1) for _ in range(min(1100, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 100))]

        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            return handlers, mask, os.listdir("/proc/self/fd"), threading.active_count(), dict(os.environ)

        def work():
            assert len(ci_gpu.snapshot()) == 2
            try:
                with ci_gpu.record() as run:
                    more_samples(run, 1)
                    raise KeyError
            except KeyError:
                print(run.report()["state"])

        before = state()
        work()
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        assert state() == before
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            print("no child")
    """
    done = python(simulated, script)
    assert (done.stdout.splitlines(), done.stderr) == (["ended", "ended", "no child"], "")
    assert not simulated.processes()


def test_blocks_nest_and_a_fork_does_not_end_them(simulated):
    script = """
        with ci_gpu.record() as outer:
            with ci_gpu.record() as inner:
                if not (pid := os.fork()):
                    sys.exit()
                os.waitpid(pid, 0)
                more_samples(inner)
            more_samples(outer)
        assert inner.path != outer.path and inner.duration_s < outer.duration_s
    """
    python(simulated, script, CI_GPU_DIR=None)


def test_beside_a_jobs_sampler_it_neither_stops_it_nor_sends_twice(simulated, receiver):
    simulated.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = receiver.url
    sidecar = simulated.watch()
    simulated.wait_for_samples()
    python(
        simulated,
        "with ci_gpu.record() as run: more_samples(run)\nassert run.path != os.environ['CI_GPU_DIR']",
    )
    simulated.wait_for_samples()
    simulated.stop(sidecar)
    simulated.run("flush")
    assert {span.resource["ci.gpu.run.id"] for span in receiver.spans()} == {
        simulated.records(RunStart)[0].run_id
    }


def test_the_sampler_ends_when_the_program_is_killed(simulated):
    python(simulated, "with ci_gpu.record(): os.kill(os.getpid(), signal.SIGKILL)", status=-9)
    assert simulated.wait_for_record(End).reason == "process_ended"
    simulated.wait_for_no_process()


@pytest.mark.parametrize(
    ("variable", "said"), [("CUDA_VISIBLE_DEVICES", "no nvidia device"), ("CI_GPU_DISABLED", "")]
)
def test_the_block_runs_with_nothing_to_sample(program, nvidia, variable, said):
    nvidia.add_gpu()
    done = python(
        program, "with ci_gpu.record() as run: run.mark('a')\nprint(run.devices)", **{variable: "1"}
    )
    assert done.stdout == "[]\n"
    assert said in done.stderr


def test_bad_arguments_raise(tmp_path):
    with pytest.raises(ci_gpu.Error, match="interval_s: expected"), ci_gpu.record(interval_s=0):
        pass
    with pytest.raises(ci_gpu.Error, match="no recording"):
        ci_gpu.load(tmp_path)


def test_load(tmp_path):
    Recording().samples([0, 60, None], [1, 3, 2]).gap(1).write(tmp_path)
    recording = ci_gpu.load(tmp_path)
    [device] = recording.devices
    assert (device.utilization, device.power_w) == (ci_gpu.Stats(min=0, mean=30, max=60), None)
    assert (device.coverage, recording.duration_s, recording.report()["state"]) == (0.75, 4, "killed")


def test_the_examples_in_the_docs_run(simulated):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)
    assert len(examples) == 3
    done = python(simulated, "\n".join(examples), CI_GPU_DIR=None)
    assert (done.stdout.count("Simulated GPU"), done.stderr) == (4, "")
