"""A test has gone past some of its failed children, and its failure may point to the others."""

import runpy
import subprocess
import sys
import textwrap
import weakref

import pytest

from ci_gpu.inprocess.failed_children import failed_children, remember_child
from ci_gpu.inprocess.failures import describe_error
from ci_gpu.inprocess.mishaps import note_failed_child
from ci_gpu.inprocess.real import calls

START = """
import os, socket, subprocess, pytest
from subprocess import Popen, run
BAD = ["false"]
def connect():
    with socket.socket() as unused, socket.socket() as client:
        unused.bind(("127.0.0.1", 0))
        client.connect(unused.getsockname())
def wait_for_health(): return False
def status(): return run(BAD).returncode
def check(): run(BAD, check=True)
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Runs code as the body of a function."""

    decode = subprocess.Popen._handle_exitstatus

    def decode_and_remember(child, status):  # The hook's own way must come before the import of `subprocess`.
        decode(child, status)
        if child.returncode:
            remember_child(child.pid, sys._getframe(1))

    def no_child(*_):
        raise ChildProcessError

    monkeypatch.setattr(calls, "waitid", no_child)  # another test may have left one
    monkeypatch.setattr(subprocess.Popen, "_handle_exitstatus", decode_and_remember)

    def job(code):
        path = tmp_path / "job.py"
        path.write_text(f"{START}def work():\n{textwrap.indent(code, '    ')}\nwork()\n")
        failed_children.clear()
        runpy.run_path(str(path))

    yield job
    failed_children.clear()


PRINTED = (
    'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nOSError: CUDA out of memory'
)
# What the first child and the printed error are to each test's failure.
TESTS = {
    "run(BAD)\nconnect()": "survived",
    "run(BAD)\nraise TimeoutError": "survived",
    "run(BAD)\nassert wait_for_health()": "survived",
    "run(BAD)\nrun(['sleep', '60'], timeout=0)": "survived",
    "with pytest.raises(subprocess.CalledProcessError):\n    check()\ncheck()": "survived",
    "assert status() == 1\nserver = Popen(BAD)\nassert server.wait() == 0": "survived",
    "assert Popen(BAD).wait() == 1\nconnect()": "guess",
    "assert Popen(BAD).wait() == 1\ncheck()": "survived",
    "server = Popen(BAD)\nos.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)\n"
    "subprocess._active.append(server)\ncheck()": "cause",  # as if the server had been forgotten
    "check()": "cause",
    "done = run(BAD)\nassert done.returncode == 0": "cause",
    "with Popen(BAD):\n    check()": "cause",
    "done = run(BAD)\nrun(BAD)\nassert done.returncode == 0": "survived",
    "run(['sleep', '60'], timeout=0)": "cause",
    "server = Popen(BAD)\nwhile True:\n    if server.poll():\n        raise KeyError": "cause",
    "with Popen(BAD):\n    connect()": "guess",
    "server = Popen(BAD)\nok = wait_for_health()\nserver.wait()\nassert ok": "guess",
}


@pytest.mark.parametrize(("code", "role"), TESTS.items(), ids=TESTS)
def test_whether_a_tests_failure_points_to_its_child(job, code, role):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        job(code)
    fields = describe_error(caught.value, lambda: PRINTED)
    assert (failed_children[0].pid in fields["survived_pids"]) == (role == "survived")
    assert (fields["failure"] == "out_of_memory") == (role != "survived")
    assert ("is_guess" in fields) == (role == "guess")


def test_the_jobs_own_decoding_of_a_status_keeps_none_of_its_variables_alive():
    model = {"weights"}
    reference = weakref.ref(model)
    note_failed_child(None, 1, sys._getframe())
    del model
    assert reference() is None


def test_a_printed_error_is_no_cause_if_no_process_can_have_ended_on_it(job):
    with pytest.raises(ConnectionRefusedError) as caught:
        job("connect()")
    assert describe_error(caught.value, lambda: PRINTED)["failure"] == "unrecognized"
