"""Whole jobs that hang, and their healthy twins. tests/pytorch has those under torchrun and mp.spawn."""

import json
import shlex
import shutil
import signal
import subprocess

import pytest

from ci_gpu.model.records import Alert, Stacks, Termination
from tests.sidecar.hangs.jobs import run_healthy, run_until_ended, write_files
from tests.support.program import ROOT, need_program
from tests.support.waiting import wait_for

RANKS = "for rank in 0 1 2; do RANK=$rank WORLD_SIZE=3 python train.py & done; wait"
TRAIN = """
    import os, time, rig, data
    def all_reduce():
        time.sleep(600)
    rig.hold(utilization=100, power_w=600)
    if os.environ["RANK"] == "2":
        data.load_batch()
    all_reduce()
"""
SERVER = """
    import http.server, threading, rig
    lock = threading.Lock()
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            lock.acquire()
            if self.path == "/healthy": lock.release()
            self.send_response(200); self.end_headers()
        def log_message(self, *_): pass
    rig.hold()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
"""
CLIENT = """
    import subprocess, sys, time, rig
    from urllib.request import urlopen
    def test_chat():
        server = subprocess.Popen([sys.executable, "server.py"], stdout=subprocess.PIPE)
        port = int(server.stdout.readline())
        rig.begin()
        while not rig.is_done():
            urlopen(f"http://127.0.0.1:{port}/PATH").close()
            PAUSE
        server.kill()
"""
PYTEST = ("python", "-m", "pytest", "-q", "--disable-plugin-autoload", "-p", "no:cacheprovider")


@pytest.fixture(autouse=True)
def _one_gpu(program, nvidia):
    program.env["CI_GPU_INTERVAL"] = "0.5"  # on a busy host, quicker ticks leave gaps, which end any stall
    nvidia.add_gpu()


def message_of(report):
    """The verdict's sentences after the first, whose duration varies."""
    return report["verdict"]["message"].split(". ", 1)[1]


def test_ranks_that_wait_at_high_power_for_one_that_spins(program):
    write_files(program, train=TRAIN, data="def load_batch():\n    while True: pass")
    report, log = run_until_ended(program, "--python-hook", "--", "sh", "-c", RANKS)
    where = (
        "Ranks 0 and 1 wait in all_reduce (train.py:3), and rank 2 never got there: "
        "it is in load_batch (data.py:2)."
    )
    assert message_of(report) == f"{where} ci-gpu ended the job."
    assert [report["verdict"][key] for key in ("cause", "kind", "ranks")] == ["stall", "collective", [2]]
    assert [group["ranks"] for group in report["stacks"]] == [[0, 1], [2], []]
    assert report["stacks"][1]["frames"] == [
        {"file": "data.py", "line": 2, "function": "load_batch"},
        {"file": "train.py", "line": 6, "function": "<module>"},
    ]
    shell = report["stacks"][2]
    assert (shell["name"], shell["state"], shell["frames"]) == ("sh", "S", [])
    first_line = next(line for line in log.splitlines() if "stall" in line)
    assert first_line.startswith("ci-gpu: stall: The job stood still for ")
    assert first_line.endswith(where)
    assert "<module> (train.py:6)" in log


def test_a_worker_of_xdist_that_waits_for_a_stale_lock_before_it_holds_memory(program):
    suite = """
        import fcntl
        def test_quick(): pass
        def build_extension():
            stale = open("lock", "w"); fcntl.flock(stale, fcntl.LOCK_EX)
            fcntl.flock(open("lock", "w"), fcntl.LOCK_EX)
        def test_kernel(): build_extension()
    """
    write_files(program, test_kernels=suite)
    report, _ = run_until_ended(program, "--tests", "--", *PYTEST, "-p", "xdist", "-n", "2")
    (pid,) = next(group["pids"] for group in report["stacks"] if "build_extension" in str(group["frames"]))
    assert report["verdict"]["message"].startswith('Test "test_kernels.py::test_kernel" hung for ')
    assert message_of(report).startswith(f"Process {pid} (")
    assert message_of(report).endswith(
        ") waits in build_extension (test_kernels.py:5). ci-gpu ended the job."
    )
    assert (report["verdict"]["kind"], report["verdict"]["ranks"]) == ("deadlock", None)


def test_its_twin_with_a_slow_compiler(program):
    shutil.copy("/bin/sh", program.bin / "cicc")
    suite = """
        import subprocess, rig
        def test_quick(): pass
        def test_kernel():
            rig.hold(); rig.begin()
            subprocess.run(["cicc", "-c", "until [ -e done ]; do :; done"], check=True)
    """
    write_files(program, test_kernels=suite)
    run_healthy(program, "--tests", "--", *PYTEST, "-p", "xdist", "-n", "2", is_looked_at=False)


def test_a_server_that_deadlocks_is_named_before_the_test_that_waits_for_it(program):
    write_files(program, server=SERVER, test_api=CLIENT.replace("PAUSE", "pass"))
    report, _ = run_until_ended(program, "--tests", "--", *PYTEST)
    server, test = (group["pids"][0] for group in report["stacks"])
    assert message_of(report) == (
        f'Process {server} ("python") waits in do_GET (server.py:5), and '
        f'process {test} ("python") waits in test_chat (test_api.py:8). ci-gpu ended the job.'
    )
    assert report["verdict"]["tests"] == ["test_api.py::test_chat"]


def test_its_twin_that_answers(program):
    client = CLIENT.replace("PATH", "healthy").replace(
        "PAUSE", "time.sleep(0.02)\n            time.sleep(0.02)"
    )
    write_files(program, server=SERVER, test_api=client)
    run_healthy(program, "--tests", "--", *PYTEST)


def test_a_download_on_one_line_is_no_hang(program):
    source = """
        import time, rig
        rig.hold(); rig.begin()
        source = open("/dev/zero", "rb", 0)
        while not rig.is_done(): source.read(100_000); time.sleep(0.1)
    """
    write_files(program, download=source)
    run_healthy(program, "--python-hook", "--", "python", "download.py")
    assert "still" not in [record.outcome for record in program.records(Stacks)]


def test_steps_that_are_nearly_all_one_wait_are_no_hang(program):
    source = """
        import time, rig
        rig.hold(utilization=100, power_w=300); rig.begin()
        while not rig.is_done(): print("step", flush=True); time.sleep(0.3)
    """
    write_files(program, steps=source)
    run_healthy(program, "--python-hook", "--", "python", "steps.py")
    assert "still" not in [record.outcome for record in program.records(Stacks)]


def test_a_poll_in_c_code_is_not_cut_short_for_its_stack(program):
    source = """
        import ctypes, os, rig
        rig.hold()
        os.mkfifo("go")
        wanted = ctypes.c_int64(1 << 32 | os.open("go", os.O_RDWR))  # a `pollfd` for POLLIN
        print("poll gave", ctypes.CDLL(None).poll(ctypes.byref(wanted), 1, -1))
    """
    write_files(program, job=source)
    flags = ("--stall-after", "1", "--time-limit", "1s", "--python-hook")  # not even at the time limit
    job = program.start("run", *flags, "--", "python", "job.py")
    alert = program.wait_for_record(Alert)
    assert alert.message.endswith("gave no stack because a signal could have cut a wait short.")
    (program.cwd / "go").write_text("go")
    assert "poll gave 1" in program.finish(job).stdout


def test_a_lone_loop_that_spins_is_announced_at_once_and_redacted_but_not_ended(program, receiver):
    program.env |= {"CI_GPU_ENDPOINT": receiver.url, "CI_GPU_BATCH_INTERVAL": "1h"}
    secret = "hf_Zk3Qw9XbT7pLm2Vn8RsY"
    write_files(program, **{f"job_{secret}": "import rig\nrig.hold()\nwhile True: pass"})
    flags = ("--stall-after", "1", "--kill-on-stall", "--python-hook")
    job = program.start("run", *flags, "--", "python", f"job_{secret}.py", HF_TOKEN=secret)
    alert = program.wait_for_record(Alert)
    (event,) = wait_for(lambda: receiver.events("ci.gpu.alert"))
    assert event.attributes == {"ci.gpu.alert.code": "stall", "ci.gpu.alert.message": alert.message}
    program.wait_for_samples(3)
    assert alert.message.endswith(" spins in <module> (job_${HF_TOKEN}.py:3).")
    assert job.poll() is None
    assert not program.records(Termination)
    log = program.stop(job, 128 + signal.SIGTERM).stderr
    assert program.report()["verdict"]["kind"] == "deadlock"
    assert secret not in log + str(program.records())


def test_the_recipe_for_py_spy(program):
    py_spy = need_program("py-spy")
    with subprocess.Popen(
        ["python", "-c", "print(flush=True); input()"], env=program.env, stdin=-1, stdout=-1
    ) as child:
        child.stdout.readline()
        may_attach = (
            subprocess.run([py_spy, "dump", "--pid", str(child.pid)], capture_output=True).returncode == 0
        )
        child.kill()
    if not may_attach:
        pytest.skip("this host refuses ptrace")
    shutil.copy(py_spy, program.bin)
    (recipe,) = [line for line in (ROOT / "docs/hangs.md").read_text().splitlines() if "py-spy dump" in line]
    command = shlex.split(recipe.rstrip("\\"))[1]
    # This names the sidecar's tree as the job's tracer, which a host with Yama requires.
    allow = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1))"
    write_files(program, job=f"{allow}\nimport time, rig\ndef stuck(): time.sleep(600)\nrig.hold(); stuck()")
    report, _ = run_until_ended(program, "--on-stall", command, "--", "python", "job.py")
    (dump,) = program.cwd.glob("stacks-*.json")
    assert json.loads(dump.read_text())[0]["frames"][0]["name"] == "stuck"
    assert "turn on --python-hook" in report["verdict"]["message"]
