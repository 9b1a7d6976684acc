import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from ci_gpu.devices.vendors import TPU_PCI_IDS
from ci_gpu.settings.declarations import SETTINGS
from tests.ci.launcher.checkout import Index
from tests.ci.podman import write_tool
from tests.devices.stand_ins.layouts import CARDS
from tests.devices.tpu.tpu_host import add_chips, add_function
from tests.support.program import ROOT, Program, need_program
from tests.support.waiting import wait_for

NO_PYTHON = {"CI_GPU_PYTHON": "false"}
# Each install compiles the checkout, so it has only what the installer and `--version` need.
SMALLEST_CHECKOUT = (
    "scripts/ci-gpu",
    "scripts/install.py",
    "requirements/*.txt",
    "ci_gpu/*.py",
    "ci_gpu/cli/*.py",
    "ci_gpu/inprocess/__init__.py",
    "ci_gpu/inprocess/constants.py",
    "ci_gpu/inprocess/sizes.py",
    "ci_gpu/model/__init__.py",
    "ci_gpu/model/errors.py",
    "ci_gpu/model/plain_text.py",
    "ci_gpu/model/units.py",
    "ci_gpu/recording/__init__.py",
    "ci_gpu/recording/locks.py",
    "ci_gpu/settings/__init__.py",
    "ci_gpu/settings/timeouts.py",
    "ci_gpu/system/*.py",
)
NOT_FOR_RUN_OR_MARK = "analysis api baseline devices export fleet gates packing report __pycache__"


class Launcher:
    """In a partial copy of the project whose locks name the packages of the test's own index."""

    def __init__(self, program, index):
        self.program = program
        self.checkout = program.folder / "ci-gpu's checkout"
        for pattern in SMALLEST_CHECKOUT:
            for file in ROOT.glob(pattern):
                folder = self.checkout / file.parent.relative_to(ROOT)
                folder.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, folder)
        self.cache = program.folder / "a cache"
        index.pin_in(self.checkout)
        (program.bin / "uv").symlink_to(need_program("uv"))
        program.env |= index.settings | {"PATH": f"{program.bin}:/usr/bin:/bin"}
        program.env |= {"CI_GPU_PYTHON": sys.executable, "CI_GPU_CACHE_DIR": str(self.cache)}

    def add_run_and_mark(self):
        ignore = shutil.ignore_patterns(*NOT_FOR_RUN_OR_MARK.split())
        shutil.copytree(ROOT / "ci_gpu", self.checkout / "ci_gpu", ignore=ignore, dirs_exist_ok=True)

    def start(self, *args, **variables):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command, env = [self.checkout / "scripts/ci-gpu", *args], self.program.env | variables
        return subprocess.Popen(command, env=env, cwd=self.program.cwd, text=True, **pipes)

    def run(self, *args, status=0, **variables):
        return self.program.finish(self.start(*args, **variables), status)


@pytest.fixture
def launcher(simulated, index):
    return Launcher(simulated, index)


def test_jobs_that_start_at_once_install_once_and_leave_the_checkout_alone(launcher, index):
    before = sorted(launcher.checkout.rglob("*"))
    jobs = [launcher.start("--version", PYTHONDONTWRITEBYTECODE="1") for _ in range(3)]
    for job in jobs:
        done = launcher.program.finish(job)
        assert (done.stdout[:7], done.stderr) == ("ci-gpu ", "")
    assert index.downloads == [("for_base", "uv")]
    assert sorted(launcher.checkout.rglob("*")) == before
    assert not list(launcher.program.cwd.iterdir())
    compiled = {path.name.partition(".")[0] for path in launcher.cache.rglob("*.pyc")}
    assert {"for_base", "locks"} <= compiled  # `--version` imports neither

    launcher.run("--version", **NO_PYTHON)  # warm, so it looks for none
    for _ in range(2):
        launcher.run("--version", "--endpoint=http://127.0.0.1:1")
    assert index.downloads == [("for_base", "uv"), ("for_export", "uv")]
    python = next(launcher.cache.glob("*/bin/python"))
    subprocess.run([python, "-I", "-c", "import for_base, for_export"], check=True)

    (launcher.checkout / "ci_gpu/version.py").write_text('__version__ = "9.9"\n')
    assert launcher.run("--version").stdout == "ci-gpu 9.9\n"
    assert len(index.downloads) == 2


def test_the_cache_outlives_a_change_of_what_python3_means(launcher):
    """As when containers with different Pythons share the runner's tool cache."""
    python3 = launcher.program.bin / "python3"
    python3.symlink_to(os.path.realpath(sys.executable))
    launcher.run("--version", CI_GPU_PYTHON="python3")
    python3.unlink()
    python3.symlink_to("/bin/false")
    assert launcher.run("--version", **NO_PYTHON).stdout.startswith("ci-gpu ")


def test_pip_serves_where_the_python_has_neither_pip_nor_ensurepip(launcher, index):
    (launcher.program.bin / "uv").unlink()
    bare = launcher.program.folder / "bare"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    (next(bare.glob("lib/*/site-packages")) / "debian.pth").write_text(
        "import sys; sys.modules['ensurepip'] = None"
    )
    done = launcher.run(
        "--version", CI_GPU_PYTHON=str(bare / "bin/python"), PIP_USER="1", PIP_PREFIX="/nowhere"
    )
    assert (done.stderr, index.downloads) == ("", [("for_base", "pip")])


def test_a_package_with_another_hash_is_refused_and_the_command_still_runs(launcher, index):
    good = index.wheels["for_base"]
    index.wheels["for_base"] += b"\0"
    done = launcher.run("run", "--", "sh", "-c", "echo ran; exit 7", status=7)
    assert done.stdout == "ran\n"
    assert done.stderr.startswith("ci-gpu: cannot install: ")
    assert "hash" in done.stderr.lower()
    assert done.stderr.count("\n") == 1
    assert "hunter2" not in done.stderr
    assert [client for _, client in index.downloads] == ["uv", "pip"]
    index.wheels["for_base"] = good
    assert launcher.run("--version").stderr == ""


def test_a_hung_install_is_given_up_and_leaves_nothing_running(launcher, index):
    launcher.add_run_and_mark()
    index.answering.clear()
    done = launcher.run("run", "--", "echo", "ran", CI_GPU_INSTALL_TIMEOUT="2s")
    assert (done.stdout, done.stderr) == (
        "ran\n",
        "ci-gpu: cannot install: not done after 2 s (CI_GPU_INSTALL_TIMEOUT)\n",
    )
    launcher.program.wait_for_no_process()
    assert not list(launcher.cache.glob("*building*"))
    launcher.run("mark", "a phase")  # these need no package, so they do not wait for one
    assert launcher.run("run", "--", "true", CI_GPU_DISABLED="1").stderr == ""


def test_a_cancel_during_the_install_frees_the_jobs_streams(launcher, index):
    index.answering.clear()
    job = launcher.start("run", "--", "true")
    wait_for(index.asked.is_set, "the install")
    launcher.program.stop(job, -signal.SIGTERM)


def test_grpc_is_installed_only_where_a_pci_device_is_a_tpu(launcher, index):
    sysroot = launcher.program.folder / "another root"
    add_chips(launcher.program.sysroot, 0)  # a network card of the same maker
    launcher.run("--version")
    assert index.downloads == [("for_base", "uv")]
    for device_id in TPU_PCI_IDS[1]:
        add_function(sysroot, "0000:00:04.0", device_id)
        assert "cannot install gRPC" in launcher.run("--version", "--sysroot", sysroot, **NO_PYTHON).stderr
    launcher.run("--version", f"--sysroot={sysroot}")
    assert index.downloads == [("for_base", "uv"), ("for_export", "uv")]


def test_a_tpu_is_read_through_the_launcher_with_no_endpoint(machine, launched):
    machine.install("tpu-runtime")
    env = machine.env | {"CI_GPU_SOURCE": ""}
    command = [launched / "scripts/ci-gpu", "devices", "--json"]
    done = subprocess.run(command, env=env, capture_output=True, check=True)
    assert [device["utilization"] for device in json.loads(done.stdout)["devices"]] == [c.load for c in CARDS]


def test_without_opentelemetry_it_still_runs(launcher):
    launcher.run("--version")
    done = launcher.run("--version", CI_GPU_ENDPOINT="http://127.0.0.1:1", **NO_PYTHON)
    assert done.stdout.startswith("ci-gpu ")
    assert "cannot install OpenTelemetry" in done.stderr


@pytest.mark.parametrize(
    ("args", "status"),
    [
        ("run --interval 2 --metrics sh -c exit${IFS}9", 9),
        ("pause -- sh -c exit${IFS}9 --strict", 9),
        ("run sh -c exit${IFS}9 --strict", 9),
        *((f"run {s.flag} sh -c exit${{IFS}}9", 9) for s in SETTINGS if not s.metavar and s.name != "strict"),
        ("run --strict -- true", 1),
        ("mark build --strict", 1),
        ("start", 0),
        ("stop", 0),
        ("123", 0),
        ("check --max-memory 1GiB", 3),
        ("wait", 3),
        ("pick --count 1 -- true", 3),
        ("doctor", 3),
        ("docker-args", 0),
        ("flush", 1),
    ],
)
def test_with_no_python_a_job_goes_on_and_a_gate_does_not_pass(launcher, args, status):
    done = launcher.run(*args.split(), status=status, **NO_PYTHON)
    assert done.stderr == "ci-gpu: cannot install: CI_GPU_PYTHON is not Python 3.10 or later\n"


def test_the_cache_prefers_the_runners_and_passes_over_what_it_cannot_use(launcher):
    folder, name = launcher.program.folder, f"ci-gpu-cache-{os.getuid()}"
    write_tool(launcher.program, "python3", f'printf "%s\\n" "$4" >>{folder}/chosen')
    places = {"CI_GPU_CACHE_DIR": "", "CI_GPU_PYTHON": "python3", "RUNNER_TOOL_CACHE": str(folder / "tools")}
    launcher.run("start", **places)
    (folder / "tools" / name).rmdir()
    (folder / "tools" / name).symlink_to(folder / "home")
    launcher.run("start", **places, HOME=os.devnull)
    assert (folder / "chosen").read_text().split() == [f"{folder}/tools/{name}", f"{folder}/tmp/{name}"]


def test_the_command_gets_the_jobs_environment_and_ci_gpu_gets_none_of_its_modules(simulated, launched):
    for module in ("ci_gpu", "argparse", "json"):
        (simulated.cwd / f"{module}.py").write_text("raise SystemExit('the job has a module of this name')")
    odd = {
        "PYTHONPATH": str(simulated.cwd),
        "A-B": "it's\n$(odd)",
        "BASH_FUNC_f%%": "() { :\n}",
        "python": "mine",
    }
    env = simulated.env | odd | {"PWD": str(simulated.cwd)}
    launcher = subprocess.Popen(
        [launched / "scripts/ci-gpu", "run", "--", "cat", "/proc/self/environ", "-"],
        env=env,
        cwd=simulated.cwd,
        text=True,
        **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
    )
    simulated.wait_for_samples()
    assert b"\0-m\0ci_gpu\0run\0" in Path(f"/proc/{launcher.pid}/cmdline").read_bytes()  # so signals reach it
    stdout, _ = launcher.communicate("stdin")
    *entries, rest = stdout.split("\0")
    assert (launcher.returncode, rest) == (0, "stdin")
    assert dict(entry.split("=", 1) for entry in entries) == env


def test_without_ci_gpu_a_command_that_cannot_run_shows_no_argument(launcher):
    done = launcher.run("run", "--", "./deploy --key=hunter2", status=127, **NO_PYTHON)
    assert ("./deploy" in done.stderr, "hunter2" in done.stderr) == (True, False)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A launcher whose cache is filled. A test that damages the cache has it built again."""
    with closing(Program(tmp_path_factory.mktemp("launcher"))) as program, closing(Index()) as index:
        launcher = Launcher(program, index)
        launcher.run("--version")
        yield launcher


@pytest.mark.parametrize(
    "victim",
    [
        "*/lib/*/site-packages/ci_gpu/cli/main.py",
        "*/pyvenv.cfg",
        "*/base",
        "*/bin/python3.*",
        "base-*/*/METADATA",
    ],
)
def test_a_half_deleted_cache_is_built_again(installed, victim):
    before = set(installed.cache.rglob("*"))
    next(installed.cache.glob(victim)).unlink()
    done = installed.run("run", "--", "echo", "ran", **NO_PYTHON)
    assert (done.stdout, "cannot install" in done.stderr) == ("ran\n", True)
    assert installed.run("--version").stderr == ""
    assert set(installed.cache.rglob("*")) >= before
