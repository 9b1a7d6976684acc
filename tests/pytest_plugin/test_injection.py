"""The ways into a test run: `run --tests`, `pytest --ci-gpu` and `docker-args`."""

import os
import shlex
import stat
import subprocess
import sys

import pytest

from ci_gpu.model.records import End, Mark
from ci_gpu.pytest_plugin.inject import plugin_environment
from ci_gpu.recording.inbox import INBOX
from ci_gpu.recording.live_samplers import live_samplers
from tests.pytest_plugin.suite import FEWER_PLUGINS, LEAN, PYTEST, run_pytest, write_tests
from tests.support.program import need_program


@pytest.fixture
def job(simulated):
    write_tests(simulated, "def test_a(): pass\ndef test_b(): assert False")
    simulated.env["CI_GPU_HOST_METRICS"] = "0"
    return simulated


def outcomes(program):
    return sorted((test["id"], test["outcome"]) for test in program.report()["tests"])


BOTH = [("test_it.py::test_a", "passed"), ("test_it.py::test_b", "failed")]


@pytest.mark.parametrize("own", [None, "", "/a:/b c"])
def test_the_folder_has_the_plugin_alone_and_precedes_the_jobs_own_path(program, own):
    environ = program.env | ({} if own is None else {"PYTHONPATH": own})
    variables = plugin_environment(str(program.recording), environ)
    folder = program.recording / "plugin"
    assert variables["PYTHONPATH"] == (f"{folder}:{own}" if own else str(folder))
    assert plugin_environment(str(program.recording), environ | variables) == variables
    assert sorted(os.listdir(folder)) == [
        "__pycache__",
        "ci_gpu_pytest",
        "sitecustomize.py",
    ]


@pytest.mark.parametrize(
    ("script", "marked"),
    [
        ("{old}", BOTH),
        ("{new} -p xdist.plugin -n1", BOTH),
        ("{old} -p ci_gpu_pytest", BOTH),
        ("PYTEST_DISABLE_PLUGIN_AUTOLOAD= {new} --disable-plugin-autoload", BOTH),
        pytest.param(
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD= {old}", BOTH, id="autoloaded where it is not installed"
        ),
        ("PYTHONPATH=src {old}", []),
        ("PYTHONPATH=src {new}", []),
    ],
)
def test_without_autoload_a_script_gets_the_plugin_and_is_never_broken_by_it(job, script, marked):
    old, new = shlex.join([need_program("pytest3.8"), *LEAN]), shlex.join([*PYTEST, *LEAN])
    command = ["sh", "-c", script.format(old=old, new=new)]
    done = job.run("run", "--tests", "--", *command, status=1, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    assert "1 failed, 1 passed in" in done.stdout
    assert outcomes(job) == marked


def test_run_lends_when_it_joins_a_sampler_and_only_if_asked(job):
    job.run("start", "--pid", os.getpid())
    job.run("run", "--", *PYTEST, *LEAN, status=1)
    job.run("run", "--", *PYTEST, *LEAN, status=1, CI_GPU_TESTS="true")
    job.run("stop")
    assert outcomes(job) == BOTH


def test_a_command_runs_though_the_plugin_cannot_be_lent(job):
    done = job.run("run", "--tests", "--dir", job.folder / "a:b", "--", "sh", "-c", "echo ${PYTHONPATH-none}")
    assert done.stdout == "none\n"
    assert "has a colon" in done.stderr


@pytest.mark.parametrize(
    ("args", "variables"),
    [(["-n1"], {"CI_GPU_DIR": None}), (["-p", "ci-gpu"], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})],
)
def test_the_option_samples_for_the_session_and_shows_the_summary(job, args, variables):
    stdout = run_pytest(job, *FEWER_PLUGINS, "--ci-gpu", *args, status=1, **variables).stdout
    assert "= ci-gpu =" in stdout
    report = job.report(CI_GPU_DIR=variables.get("CI_GPU_DIR", job.recording))
    assert sorted((test["id"], test["outcome"]) for test in report["tests"]) == BOTH
    assert (report["state"], report["exit_status"]) == ("ended", 1)


def test_the_option_joins_the_jobs_sampler_and_leaves_it_running(job):
    job.run("start", "--pid", os.getpid())
    assert "ci-gpu" not in run_pytest(job, *FEWER_PLUGINS, "--ci-gpu", "--tb=no", status=1).stdout
    job.wait_for_record(Mark, lambda mark: mark.outcome == "failed")
    assert live_samplers(str(job.recording))
    assert job.records(End) == []


def test_the_option_without_a_gpu_says_so_and_fails_nothing(program):
    write_tests(program, "def test_a(): pass")
    assert "no GPU" in run_pytest(program, *FEWER_PLUGINS, "--ci-gpu", CI_GPU_SOURCE="amd-sysfs").stdout


def test_docker_args_open_up_the_inbox_and_nothing_else(job):
    job.run("start", "--pid", os.getpid())
    done = job.run("docker-args", "--pythonpath", "/src", "--no-torch-peak", PYTHONPATH="/of/the/host")
    assert (done.stdout.split(), done.stderr) == (
        [
            f"--volume={job.recording}/plugin:/.ci-gpu/plugin:ro,z",
            f"--volume={job.recording}/private/inbox:/.ci-gpu/inbox:z",
            f"--volume={job.recording}/private/bytecode:/.ci-gpu/plugin/__pycache__:z",
            "--env=PYTHONPATH=/.ci-gpu/plugin:/src",
            "--env=CI_GPU_INBOX=/.ci-gpu/inbox",
            "--env=CI_GPU_TORCH_PEAK=0",
        ],
        "",
    )
    paths = [job.recording, *job.recording.iterdir()]
    assert {path.name for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077} == {"plugin"}


def test_another_user_of_the_host_cannot_reach_the_inbox_in_a_directory_that_the_job_made(job):
    if os.geteuid():
        pytest.skip("only root can change its user")
    job.recording.mkdir(mode=0o755)
    job.run("start", "--pid", os.getpid())
    job.run("docker-args")

    def can_write(path, cwd):
        return subprocess.run(["test", "-w", path], cwd=cwd, user=65534, group=65534).returncode == 0

    assert can_write("wake", cwd=job.recording / INBOX)  # as in the container, where it is mounted
    assert not can_write(f"{INBOX}/wake", cwd=job.recording)
    assert not can_write(f"{INBOX}/messages", cwd=job.recording)


def test_docker_args_quote_an_odd_path(job):
    directory = job.folder / "it's $(a) *"
    done = job.run("docker-args", "--dir", directory)
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {done.stdout}"], text=True).splitlines()
    assert words[1] == f"--volume={directory}/private/inbox:/.ci-gpu/inbox:z"
    assert "eval" in done.stderr


def test_docker_args_print_no_flag_without_a_recording(job):
    done = job.run("docker-args", CI_GPU_DIR=None)
    assert (done.stdout, "no sampler" in done.stderr) == ("", True)
    assert job.run("docker-args", CI_GPU_DISABLED=1).stdout == ""


IN_CONTAINER = """
set -e
mount -t tmpfs none /mnt
mkdir /mnt/plugin /mnt/inbox /mnt/python /mnt/tests
mount --bind -o ro "$1" /mnt/plugin
mount --bind "$2" /mnt/inbox
mount --bind "$3" /mnt/plugin/__pycache__
mount --bind "$4" /mnt/python
cp test_it.py /mnt/tests
cd /mnt/tests
shift 4
exec setpriv --reuid 65534 --regid 65534 --clear-groups env -i "$@" /mnt/python/bin/python -m pytest
"""


def test_another_user_in_another_pid_namespace_can_mark(job):
    unshare = [need_program("unshare"), "--pid", "--fork", "--mount-proc"]
    if os.geteuid() or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("only root can make a namespace and change its user")
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(need_program("pytest3.8"))))
    job.run("start", "--pid", os.getpid())
    flags = [word.partition("=") for word in shlex.split(job.run("docker-args", umask=0o077).stdout)]
    volumes = [value.partition(":")[0] for flag, _, value in flags if flag == "--volume"]
    variables = [value.replace("/.ci-gpu", "/mnt") for flag, _, value in flags if flag == "--env"]
    command = [*unshare, "sh", "-c", IN_CONTAINER, "sh", *volumes, prefix, *variables]
    done = subprocess.run(command, cwd=job.cwd, env=os.environ, capture_output=True, text=True)
    assert "1 failed, 1 passed" in done.stdout, done.stderr
    job.run("stop")
    assert outcomes(job) == BOTH
    assert {mark.process.partition(":")[0] for mark in job.records(Mark) if mark.process} == {"1"}


def test_a_program_that_imported_ci_gpu_can_run_pytest_without_a_warning(program):
    """pytest wants to rewrite the package of an installed plugin. `-p` asks the same of an editable one."""
    write_tests(program, "def test_a(): pass")
    source = "import sys, ci_gpu, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    assert "1 passed" in run_pytest(program, "-p", "ci_gpu", command=[sys.executable, "-c", source]).stdout
