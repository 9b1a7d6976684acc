"""The plugin in real pytest runs. No sampler reads the inbox, so the tests do."""

import ast
import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ci_gpu import inprocess
from ci_gpu.inprocess.constants import DIED, RERUNS
from ci_gpu.inprocess.sender import Sender
from ci_gpu.sidecar.marks import MAX_NAME_CHARACTERS
from ci_gpu.system import procfs
from tests.pytest_plugin.suite import (
    FEWER_PLUGINS,
    PYTEST,
    ends,
    inject,
    marks,
    messages,
    pairs,
    run_pytest,
    write_tests,
)
from tests.support.program import Program, need_program

OUTCOMES = """
    import pytest

    @pytest.fixture
    def bad_setup(): raise OSError
    @pytest.fixture
    def bad_teardown():
        yield
        raise OSError

    def test_passed(): pass
    def test_failed(): assert False
    def test_failed_twice(bad_teardown): assert False
    def test_error_before(bad_setup): pass
    def test_error_after(bad_teardown): pass
    @pytest.mark.skip
    def test_skipped(): pass
    @pytest.mark.xfail
    def test_xfailed(): assert False
    @pytest.mark.xfail
    def test_xpassed(): pass
"""


@pytest.fixture
def injected(program):
    """ci-gpu is installed too, so every run here has both copies of the plugin."""
    inject(program)
    return program


@pytest.fixture(scope="module", params=[("this", 0), ("this", 2), ("3.8", 0), ("3.8", 2)], ids=str)
def every_outcome(request, tmp_path_factory):
    """A finished run of OUTCOMES and of a file that skips itself, and how many processes ran tests."""
    python, workers = request.param
    command = PYTEST if python == "this" else [need_program("pytest3.8")]
    with contextlib.closing(Program(tmp_path_factory.mktemp("outcomes"))) as program:
        inject(program)
        write_tests(program, OUTCOMES)
        write_tests(program, "import pytest\npytest.importorskip('no_such_framework')", "test_gpu.py")
        run_pytest(program, *FEWER_PLUGINS, f"-n{workers}", command=command, status=1)
    return program, max(workers, 1)


def test_each_test_is_marked_once_with_its_outcome(every_outcome):
    program, process_count = every_outcome
    outcomes = ends(program, "outcome")
    failures = {("failure", name) for name, outcome in outcomes.items() if outcome in ("failed", "error")}
    assert failures <= set(marks(program))
    assert sorted(mark for mark in marks(program) if mark not in failures) == sorted(pairs(*outcomes))
    del outcomes["test_gpu.py"]
    assert len(outcomes) == 8
    assert outcomes == {name: name.split("_")[1] for name in outcomes}
    of_tests = [message for message in messages(program) if message["name"] != "test_gpu.py"]
    assert len({message["process"] for message in of_tests}) == process_count


def test_a_file_that_skips_itself_is_one_skipped_test(every_outcome):
    program, _ = every_outcome
    assert [mark for mark in marks(program) if mark[1] == "test_gpu.py"] == pairs("test_gpu.py")
    assert ends(program, "outcome")["test_gpu.py"] == "skipped"


def test_the_process_is_named_as_the_sampler_names_it():
    assert Sender("").identity() == procfs.identity(procfs.stat(os.getpid()))


def test_it_imports_only_the_standard_library():
    sources = Path(inprocess.__file__).parent.glob("*.py")
    nodes = [node for source in sources for node in ast.walk(ast.parse(source.read_text()))]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert {name.partition(".")[0] for name in imported} - {"pytest"} <= sys.stdlib_module_names


def test_it_is_inert_unless_asked_for(injected):
    write_tests(injected, "def test_a(): pass")
    run_pytest(injected, *FEWER_PLUGINS, CI_GPU_INBOX=None)
    assert messages(injected) == []


def test_tests_that_patch_fork_close_and_nest_are_marked_like_any_other(injected):
    write_tests(injected, "def test_inner(): pass", "inner.py")
    write_tests(
        injected,
        """
        import json, os, sys, time, pytest

        @pytest.fixture(scope="module")
        def patched():
            with pytest.MonkeyPatch.context() as patch:
                for name in ("os.open", "os.read", "os.write", "os.close", "builtins.open", "json.dumps"):
                    patch.setattr(name, None)
                patch.setattr("os.getpid", lambda: 1)
                patch.setattr("time.clock_gettime_ns", lambda clock: 0)
                patch.delenv("CI_GPU_INBOX")
                yield

        def test_holds_no_descriptor():
            links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
            assert not [link for link in links if "inbox" in link]

        def test_nests():
            for _ in range(2):
                assert pytest.main(["inner.py", *sys.argv[1:]]) == 0

        def test_forks(request):
            if pid := os.fork():
                os.waitpid(pid, 0)
            else:
                request.session.shouldstop = "the child goes back into pytest, and ends after this test"

        def test_patches(patched): pass
        def test_is_still_patched(patched): pass
        """,
    )
    run_pytest(injected, *FEWER_PLUGINS)
    names = ("holds_no_descriptor", "nests", "forks", "patches", "is_still_patched")
    assert marks(injected) == pairs(*(f"test_{name}" for name in names))
    times_ns = [message["steady_ns"] for message in messages(injected)]
    assert times_ns == sorted(times_ns)
    assert len({message["process"] for message in messages(injected)}) == 1


def test_nothing_that_befalls_the_inbox_shows_in_the_run(injected):
    write_tests(
        injected,
        """
        import os, resource, shutil
        inbox = os.environ["CI_GPU_INBOX"]

        def test_nobody_reads_the_wake_ups():
            global wake
            wake = os.open(inbox + "/wake", os.O_RDWR | os.O_NONBLOCK)
            os.write(wake, bytes(1 << 20))
        def test_full_disk(): resource.setrlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        def test_room_again(): resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        def test_removed(): shutil.rmtree(inbox)
        def test_a_pipe_in_its_place():
            os.mkdir(inbox)
            os.mkfifo(inbox + "/messages")
        def test_last(): pass
        """,
    )
    dots, total = run_pytest(injected, *FEWER_PLUGINS, "-s").stdout.splitlines()
    assert (dots, total.partition(" in ")[0]) == ("......", "6 passed")


def test_huge_and_odd_ids_arrive_bounded_and_apart(injected):
    write_tests(
        injected,
        r"""
        import pytest
        @pytest.mark.parametrize("n", range(3), ids=["x" * 500_000 + "a", "x" * 500_000 + "b", '"\né\udc80'])
        def test_a(n): pass
        """,
    )
    run_pytest(
        injected,
        *FEWER_PLUGINS,
        "-o",
        "disable_test_id_escaping_and_forfeit_all_rights_to_community_support=1",
    )
    first, second, odd = ends(injected, "name").values()
    assert (len(first), len(second)) == (MAX_NAME_CHARACTERS, MAX_NAME_CHARACTERS)
    assert odd == 'test_it.py::test_a["\né\udc80]'


def test_a_job_that_loses_the_folder_still_runs(injected):
    write_tests(injected, "def test_a(): pass")
    shutil.rmtree(injected.recording)
    assert "1 passed" in run_pytest(injected, *FEWER_PLUGINS, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout


def test_xdists_controller_ends_the_test_of_a_crashed_worker(injected):
    write_tests(injected, "import os\ndef test_a(): os._exit(1)\ndef test_b(): pass")
    run_pytest(injected, *FEWER_PLUGINS, "-n1", status=1)
    assert ends(injected, "outcome") == {"test_a": DIED, "test_b": "passed"}


def test_each_command_has_its_own_session_unless_it_is_for_reruns(program):
    inject(program)
    write_tests(program, "def test_it(): pass")
    with_cache = [*PYTEST, *FEWER_PLUGINS, "-pno:hypothesispytest", "-pno:xdist"]
    for flags, variables in [
        ([], {}),
        ([], {"RANK": "1", "WORLD_SIZE": "2"}),
        (["--last-failed"], {}),
        ([], {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RESTART_COUNT": "1"}),
    ]:
        subprocess.run([*with_cache, *flags], env=program.env | variables, cwd=program.cwd, check=True)
    starts = [message for message in messages(program) if message["kind"] == "test_start"]
    assert [start.get("rank") for start in starts] == [None, 1, None, 1]
    first, second, *reruns = (start["session"] for start in starts)
    assert len({first, second, RERUNS}) == 3
    assert reruns == [RERUNS, RERUNS]
