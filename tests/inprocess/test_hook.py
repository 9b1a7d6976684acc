"""The start-up hook in real processes: what it reports, and that the process cannot tell."""

import ast
import importlib
import inspect
import os
import shlex
import subprocess
import sys
import textwrap

import pytest

from ci_gpu.model.records import PythonProcess
from ci_gpu.pytest_plugin.bundle import BUNDLED
from ci_gpu.pytest_plugin.inject import plugin_environment
from tests.pytest_plugin.suite import FEWER_PLUGINS, LEAN, PYTEST, all_messages, run_pytest, write_tests
from tests.support.program import need_program

OOM = "RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 8.00 GiB')"


def python_of(version):
    if version == "this":
        return sys.executable
    return os.path.join(os.path.dirname(os.path.realpath(need_program(f"pytest{version}"))), "python")


def run(program, source, *, is_hooked=True, python=sys.executable, args=("job.py",), **variables):
    """Returns the exit status and the output of a script."""
    (program.cwd / "job.py").write_text(textwrap.dedent(source))
    env = program.env | variables
    if is_hooked:
        env |= plugin_environment(str(program.recording), env)
    done = subprocess.run([python, *args], env=env, cwd=program.cwd, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def run_unchanged(program, source, **options):
    """Runs a script with the hook, and checks that it ends and prints just as it does without."""
    result = run(program, source, **options)
    assert result == run(program, source, is_hooked=False, **options)
    return result


def sent(program, kind):
    return [message for message in all_messages(program) if message["kind"] == kind]


RAISE = f"raise {OOM}"
ENDINGS = {
    "plain": RAISE,
    "another excepthook": f"import sys; sys.excepthook = lambda *_: print('mine'); {RAISE}",
    "an excepthook that exits at once": f"import os, sys; sys.excepthook = lambda *_: os._exit(3); {RAISE}",
    "killed while it waits for a thread": (
        "import os, threading\n"
        "threading.Thread(target=lambda: (threading.main_thread().join(), os.kill(os.getpid(), 9))).start()\n"
        + RAISE
    ),
    "in a forked child": f"import os\nif not os.fork(): {RAISE}\nos.wait()",
    "with files named like the library's": (
        f"for name in 'json', 'signal', 're', 'ctypes': open(name + '.py', 'w').write('print(1)')\n{RAISE}"
    ),
}


@pytest.mark.parametrize("source", ENDINGS.values(), ids=ENDINGS)
def test_the_exception_that_ends_a_process_is_reported_once(program, source):
    run_unchanged(program, source, RANK="1", WORLD_SIZE="2")
    (failure,) = sent(program, "failure")
    assert (failure["failure"], failure["requested_bytes"], failure["rank"]) == ("out_of_memory", 2 << 30, 1)
    assert failure["process"] == sent(program, "python_process")[-1]["process"]
    assert "Tried" not in str(all_messages(program))


def test_the_exception_of_a_module_is_reported_though_warnings_are_errors(program):
    run_unchanged(program, RAISE, args=("-Werror", "-Xdev", "-m", "job"))
    assert len(sent(program, "failure")) == 1


HEALTHY = {
    "caught": f"try: {RAISE}\nexcept RuntimeError: pass",
    "an exit status": "raise SystemExit(3)",
    "an interrupt": "raise KeyboardInterrupt",
    "in a console": f"import code; code.InteractiveConsole().runsource({RAISE!r}, symbol='exec')",
    "in a thread": f"import threading\ndef work(): {RAISE}\nthreading.Thread(target=work).start()",
    "a pickled exit": "import os, pickle; pickle.loads(pickle.dumps(os._exit))(4)",
}


@pytest.mark.parametrize("source", HEALTHY.values(), ids=HEALTHY)
def test_other_exceptions_are_not_reported(program, source):
    run_unchanged(program, source)
    assert (len(sent(program, "python_process")), sent(program, "failure")) == (1, [])


CHILDREN = f"""
    import multiprocessing, os, sys
    def fail(): {RAISE}
    def give_up():
        try: fail()
        except RuntimeError: sys.exit(5)
    def stop(): raise StopIteration
    def succeed():
        open("/proc/self/comm", "w").write("a) b (c")
        os.environ.update(RANK="3", WORLD_SIZE="4")
    if __name__ == "__main__":
        for method in "fork", "spawn", "forkserver":
            for target in (fail, give_up, stop, succeed) if method == "fork" else (fail,):
                child = multiprocessing.get_context(method).Process(target=target)
                child.start()
                child.join()
                print(child.exitcode)
"""


@pytest.mark.parametrize("version", ["this", "3.8"])
def test_children_of_multiprocessing_report_themselves_and_their_exceptions(program, version):
    del program.env["TMPDIR"]  # the test's own is too long for the address of a fork server's socket
    _, stdout, _ = run_unchanged(program, CHILDREN, python=python_of(version))
    assert stdout.split() == ["1", "5", "1", "0", "1", "1"]
    failures = sent(program, "failure")
    oom = "out_of_memory"
    assert [failure["failure"] for failure in failures] == [oom, oom, "unrecognized", oom, oom]
    records = sent(program, "python_process")
    parents = {record["process"]: record["parent"] for record in records}
    *direct, served = (parents[failure["process"]] for failure in failures)
    assert {*direct, parents[served]} == {records[0]["process"]}
    assert [(record["rank"], record["world_size"]) for record in records if "rank" in record] == [(3, 4)]


CRASHES = """
    import asyncio, multiprocessing, os, pickle, resource, subprocess
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pickle.dumps(os.waitstatus_to_exitcode)
    pids = []
    for ending in "exit 11", "kill -KILL $$", "kill -TERM $$", "kill -SEGV $$":
        shell = subprocess.Popen(["sh", "-c", ending])
        print(shell.wait())
    forked = multiprocessing.get_context("fork").Process(target=os.abort)
    forked.start()
    forked.join()
    async def serve():
        server = await asyncio.create_subprocess_exec("sh", "-c", "kill -BUS $$")
        print(await server.wait())
        return server
    server = asyncio.run(serve())
    open("pids", "a").write(f"{shell.pid} {forked.pid} {server.pid} ")
"""


def test_a_parent_reports_the_children_that_crashed(program):
    run_unchanged(program, CRASHES)
    pids = map(int, (program.cwd / "pids").read_text().split()[:3])
    crashes = [(failure["child_pid"], failure["signal"]) for failure in sent(program, "failure")]
    assert crashes == list(zip(pids, (11, 6, 7), strict=True))


SURROUNDINGS = """
    import sys
    print(sorted(name for name in sys.modules.keys() - sys.builtin_module_names if "ci_gpu" not in name))
    import os
    print(len(os.listdir("/proc/self/task")), sys.excepthook is sys.__excepthook__, sys.dont_write_bytecode)
    print(sorted(os.listdir("/proc/self/fd")))
    print(os.open(os.devnull, os.O_RDONLY), sys.gettrace(), sys.getprofile())
    import threading
    print(type(threading.__loader__), type(threading.__spec__.loader))
"""


@pytest.mark.parametrize("version", ["this", "3.8", "3.6"])
def test_it_adds_no_module_thread_descriptor_or_output(program, version):
    run_unchanged(program, SURROUNDINGS, python=python_of(version), PYTHONDONTWRITEBYTECODE="1")
    assert len(sent(program, "python_process")) == (0 if version == "3.6" else 1)


HOLDS_FILE = """
    import os, sys
    def show(): print(os.path.exists("/proc/self/fd/200"), end=" ", flush=True)
    def show_here_and_in_child():
        show()
        os.wait() if os.fork() else (show(), os._exit(0))
    class Plugin:
        def pytest_runtestloop(self): show_here_and_in_child()
    def session(*flags):
        flags = ("-p", "no:terminal", "-p", "no:cacheprovider", "-s", "--disable-plugin-autoload", *flags)
        __import__("pytest").main(list(flags), [Plugin()])
"""


@pytest.mark.parametrize(
    ("source", "holds"),
    [
        ("show(); import cupy; show_here_and_in_child()", "False True True"),
        ("import pytest; show(); session(); show()", "False True False False"),
        ("session('-p', 'no:faulthandler')", "False False"),
    ],
    ids=["a GPU framework", "pytest", "pytest without a descriptor of its own"],
)
def test_which_processes_hold_a_file_for_their_stacks(program, source, holds):
    (program.cwd / "cupy.py").touch()
    assert run(program, f"{HOLDS_FILE}    {source}") == (0, f"{holds} ", "")


def test_it_looks_like_no_installed_package(program):
    source = "from importlib.metadata import distributions; print(sorted(d.name for d in distributions()))"
    run_unchanged(program, source)


@pytest.mark.parametrize("version", ["this", "3.6"])
@pytest.mark.parametrize("own", ["import sys; print('own'); sys.path.append('/added')", "import missing"])
def test_the_jobs_own_sitecustomize_runs_once(program, version, own):
    (program.folder / "sitecustomize.py").write_text(own)
    source = "import sys; print(getattr(sys.modules.get('sitecustomize'), '__file__', None), sys.path[-1])"
    _, stdout, stderr = run_unchanged(
        program, source, python=python_of(version), PYTHONPATH=str(program.folder)
    )
    assert "missing" in stderr if "missing" in own else stdout.startswith("own\n")


def test_a_job_within_a_job_reports_once(program):
    program.env |= plugin_environment(str(program.folder / "outer"), program.env)
    assert run(program, RAISE)[0] == 1
    assert [message["kind"] for message in all_messages(program)] == ["python_process", "failure"]


FORKS_AMONG_MOCKS = """
    import os
    from unittest import mock
    with mock.patch("os.getpid") as getpid, mock.patch("os.getppid") as getppid:
        if not os.fork():
            print(getpid.call_count, getppid.call_count, flush=True)
            os._exit(0)
    os.wait()
"""


def test_a_forked_child_calls_none_of_the_jobs_mocks(program):
    run_unchanged(program, FORKS_AMONG_MOCKS, RANK="1", WORLD_SIZE="2")


def test_a_lost_inbox_harms_nothing(program):
    source = (
        f"import os, shutil, subprocess, sys\nshutil.rmtree({str(program.recording)!r} + '/private', True)\n"
    )
    run_unchanged(program, f"{source}subprocess.run([sys.executable, '-c', 'print(1)'])\n{RAISE}")


def test_a_process_is_recorded_with_the_test_that_started_it(simulated):
    del simulated.env["TMPDIR"]  # the test's own is too long for the address of a fork server's socket
    source = """
        import multiprocessing, os, subprocess, sys
        def serve():
            child = multiprocessing.get_context("forkserver").Process(target=int)
            child.start()
            child.join()
        def test_a(): serve()
        def test_b(): serve()
        def test_c():
            subprocess.run([sys.executable, "-c", ""], env=dict(os.environ, RANK="1", WORLD_SIZE="2"))
    """
    write_tests(simulated, source)
    simulated.run("run", "--tests", "--", *PYTEST, *LEAN)
    runner, *_, first, second, third = simulated.records(PythonProcess)
    assert [record.test[-6:] for record in (runner, first, second, third)] == [
        "",
        "test_a",
        "test_b",
        "test_c",
    ]
    assert (third.parent, third.rank, third.world_size) == (runner.process, 1, 2)


@pytest.mark.parametrize(
    ("flags", "processes", "tests"), [(["--python-hook"], 1, 0), (["--tests", "--no-python-hook"], 0, 1)]
)
def test_the_hook_and_the_tests_work_without_each_other(simulated, flags, processes, tests):
    write_tests(simulated, "def test_a(): pass")
    simulated.run("run", *flags, "--", *PYTEST, *LEAN)
    assert (len(simulated.records(PythonProcess)), len(simulated.report()["tests"])) == (processes, tests)


def test_start_prints_the_variables_that_load_the_hook(simulated):
    python = shlex.quote(sys.executable)
    script = f"""
        eval "$({python} -m ci_gpu start --strict --env --python-hook)"
        RANK=1 WORLD_SIZE=2 {python} -c ''
        CI_GPU_PYTHON_HOOK=0 RANK=0 WORLD_SIZE=2 {python} -c ''
        {python} -m ci_gpu stop --quiet
    """
    done = subprocess.run(["sh", "-ec", script], env=simulated.env, cwd=simulated.cwd, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert {record.rank for record in simulated.records(PythonProcess)} - {None} == {1}


def test_under_pytests_own_option_subprocesses_get_the_hook(simulated):
    write_tests(simulated, "import subprocess, sys\ndef test_a(): subprocess.run([sys.executable, '-c', ''])")
    run_pytest(simulated, *FEWER_PLUGINS, "--ci-gpu")
    assert [record.test for record in simulated.records(PythonProcess)] == ["test_it.py::test_a"]


def test_a_python_of_another_version_leaves_its_bytecode_and_a_new_copy_removes_it(program):
    def bundles():
        return sorted(path.suffix for path in (program.recording / "plugin/__pycache__").glob("bundle.*"))

    assert run(program, "", python=python_of("3.8"), PYTHONDONTWRITEBYTECODE="1") == (0, "", "")
    own = f".{sys.implementation.cache_tag}"
    assert bundles() == sorted([".cpython-38", own])
    assert (program.recording / "plugin/__pycache__/sitecustomize.cpython-38.pyc").exists()
    plugin_environment(str(program.recording), program.env)
    assert bundles() == [own]


def test_the_bundled_modules_can_share_one_namespace():
    meanings = {}
    for name in BUNDLED:
        module = importlib.import_module(f"ci_gpu.inprocess.{name}")
        for key, value in vars(module).items():
            if not key.startswith("__"):
                assert meanings.setdefault(key, value) is value, f"{name}.py gives {key} another meaning"
        for statement in ast.parse(inspect.getsource(module)).body:
            if isinstance(statement, ast.ImportFrom) and statement.level:
                assert statement.module in BUNDLED[: BUNDLED.index(name)]
                assert not any(alias.asname for alias in statement.names)


def test_a_damaged_bundle_is_made_again(program):
    program.env |= plugin_environment(str(program.recording), program.env)
    (bundle,) = (program.recording / "plugin/__pycache__").glob("bundle.*")
    bundle.write_bytes(bundle.read_bytes()[:1000])
    assert run(program, "", is_hooked=False) == (0, "", "")
    assert (len(sent(program, "python_process")), bundle.stat().st_size > 1000) == (1, True)
