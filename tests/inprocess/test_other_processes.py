"""An exception is about another process only if it says so, or comes from a check of that process."""

import runpy
import textwrap

import pytest

from ci_gpu.inprocess.failures import describe_error
from ci_gpu.inprocess.real import calls

START = """
import multiprocessing, os, queue, subprocess, threading, unittest, urllib.error
import pytest
case = unittest.TestCase()
def run(status): return subprocess.run(["sh", "-c", f"exit {status}"], capture_output=True)
def answers(): return False
wait_for_health = answers
class Reply:
    def __init__(self, status_code): self.status_code, self.ready = status_code, True
def start(): return subprocess.Popen(["false"], stdout=subprocess.PIPE)
"""
ABOUT_A_PROCESS = [
    "done = run(1)\nassert done.returncode == 0",
    "assert run(1).returncode == 0",
    "done = run(1)\ncase.assertEqual(\n    done.returncode,\n    0,\n)",
    "status = subprocess.call(['false'])\nassert status == 0",
    "assert os.system('false') == 0",
    "done = run(1)\nif done.returncode:\n    print()\n    pytest.fail('no good')",
    "with start() as child:\n    if child.wait() == 0:\n        pass\n    else:\n        raise KeyError",
    "with start() as child:\n    assert child.stdout.readline() == b'ready'",
    "with start() as child:\n    if not child.stdout.readline():\n        raise RuntimeError('no answer')",
    "with start() as case.child:\n    case.child.wait()\n    code = case.child.poll()\n    assert not code",
    "child = multiprocessing.Process(target=os._exit, args=(1,))\nchild.start()\nchild.join()\n"
    "assert child.exitcode == 0",
    "assert all(each.returncode == 0 for each in [run(0), run(1)])",
    "raise ConnectionRefusedError",
    "raise TimeoutError",
    "queue.Queue().get(block=False)",
    "raise urllib.error.HTTPError('http://localhost', 500, 'Oops', {}, None)",
    "raise RuntimeError('Server exited unexpectedly.')",
    "assert False, 'the worker did not start'",
    "raise RuntimeError('no answer') from EOFError()",
    "assert wait_for_health()",
    "is_ready = answers()\ncase.assertTrue(is_ready)",
    "if not wait_for_health():\n    raise RuntimeError('gave up')",
    "raise RuntimeError('Timed out after 60 s')",
    "pytest.fail('http://localhost:8000 never became healthy')",
    "reply = Reply(503)\nassert reply.status_code == 200",
]
ABOUT_SOMETHING_ELSE = [
    "done = run(1)\nassert done.returncode == 1\nassert 1 == 2",
    "run(1)\nassert 1 == 2",
    "reply = Reply(404)\nassert reply.status_code == 200",
    "reply = Reply(200)\nassert reply.ready and 1 == 2",
    "already = False\nassert already",
    "pytest.fail('Timeout (>6.0s) from pytest-timeout.')",
    "done = run(1)\nassert 1 == 2, done.returncode",
    "done = run(1)\ncase.assertEqual(1, 2, done.returncode)",
    "done = run(1)\nassert b'hint' in done.stdout",
    "done = run(1)\nif done.returncode:\n    assert 1 == 2",
    "done = run(1)\nif done.returncode:\n    {}['key']",
    "run(1)\ndone = run(0)\nassert done.returncode == 1",
    "value = run(1).returncode\nvalue = 3\nassert value == 0",
    "run(1)\nevent = threading.Event()\nassert event.wait(0)",
    "with pytest.raises(subprocess.CalledProcessError):\n    run(1).check_returncode()\nraise ValueError",
    "try:\n    run(1).check_returncode()\nexcept subprocess.CalledProcessError:\n    assert 1 == 2",
    "raise urllib.error.HTTPError('http://localhost', 404, 'Not found', {}, None)",
    "raise AssertionError(\"assert 'the server died' == 'ok'\")",
]


@pytest.mark.parametrize("code", ABOUT_A_PROCESS + ABOUT_SOMETHING_ELSE)
def test_what_a_failure_is_about(tmp_path, monkeypatch, code):
    monkeypatch.setattr(calls, "waitid", lambda *_: None)  # another test may have left a child
    path = tmp_path / "job.py"
    path.write_text(f"{START}def work():\n{textwrap.indent(code, '    ')}\n")
    with pytest.raises((Exception, pytest.fail.Exception)) as caught:
        runpy.run_path(str(path))["work"]()
    assert not isinstance(caught.value, NameError | SyntaxError)
    assert ("is_about_other_process" in describe_error(caught.value)) == (code in ABOUT_A_PROCESS)
