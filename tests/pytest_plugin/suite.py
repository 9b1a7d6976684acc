"""A job's own test suite, and the marks that running it leaves."""

import json
import subprocess
import sys
import textwrap

from ci_gpu.pytest_plugin.inject import plugin_environment
from ci_gpu.recording.inbox import INBOX

QUICK_EXIT = "-ptests.support.quick_exit"
PYTEST = (sys.executable, "-m", "pytest", QUICK_EXIT)
QUIET = ("-q", "-W", "error", "-p", "no:cacheprovider", "-p", "no:hypothesispytest")
_UNUSED_PLUGINS = "doctest junitxml pastebin pytest_cov rerunfailures timeout unraisableexception"
FEWER_PLUGINS = tuple(f"-pno:{name}" for name in _UNUSED_PLUGINS.split())  # for a quicker start and end
LEAN = (*QUIET, *FEWER_PLUGINS)


def write_tests(program, source, name="test_it.py"):
    (program.cwd / name).write_text(textwrap.dedent(source))


def inject(program):
    program.env |= plugin_environment(str(program.recording), program.env)


def run_pytest(program, *args, command=PYTEST, status=0, **variables):
    process = subprocess.Popen(
        [*command, *QUIET, *args],
        env={name: value for name, value in (program.env | variables).items() if value is not None},
        cwd=program.cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    done = program.finish(process, status=None)
    assert (done.returncode, done.stderr) == (status, ""), done.stdout
    return done


def all_messages(program):
    lines = (program.recording / INBOX / "messages").read_text().splitlines()
    return [json.loads(line) for line in lines if line]


def messages(program):
    """The plugin's messages, without those in which the start-up hook reports a process."""
    return [message for message in all_messages(program) if not message["kind"].startswith("python_")]


def marks(program):
    """Each as its kind and the last part of its test's id."""
    return [(m["kind"], m["name"].rpartition("::")[2]) for m in messages(program) if m["kind"] != "collected"]


def pairs(*names):
    return [(kind, name) for name in names for kind in ("test_start", "test_end")]


def ends(program, field):
    return {m["name"].rpartition("::")[2]: m.get(field) for m in messages(program) if m["kind"] == "test_end"}
