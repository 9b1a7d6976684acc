"""A stand-in for GitHub's runner, as far as a JavaScript action can tell."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tests.ci.jobs import GITHUB
from tests.support.program import ROOT, need_program
from tests.support.waiting import TIMEOUT_S

_FILES = ("ENV", "OUTPUT", "PATH", "STATE", "STEP_SUMMARY")


class Step(NamedTuple):
    status: int
    log: str
    commands: list  # (name, text) of each workflow command that the runner would obey
    outputs: dict
    summary: str
    post_env: dict

    def told(self, name):
        return [unquote(text) for command, text in self.commands if command == name]


class Runner:
    """One job. `wrapper` is what comes before each step's command, such as `docker exec`."""

    def __init__(self, program, action=ROOT, wrapper=(), **variables):
        self._program, self._action, self._wrapper = program, action, wrapper
        self._temp = tempfile.mkdtemp(prefix="runner-", dir=program.folder)
        self.env = {name: value for name, value in program.env.items() if name != "CI_GPU_DIR"}
        self.env |= GITHUB | {"RUNNER_TEMP": self._temp} | variables
        self._token = self.env.pop("ACTIONS_RUNTIME_TOKEN", "runtime-secret")  # a `run:` step gets none

    def main(self, **inputs):
        env = {f"INPUT_{name.upper().replace('_', '-')}": str(value) for name, value in inputs.items()}
        return self._node("main.js", env | {"ACTIONS_RUNTIME_TOKEN": self._token})

    def post(self, main):
        return self._node("post.js", main.post_env)

    def shell(self, script):
        return self._run(["sh", "-ec", script], {})

    def _node(self, script, env):
        return self._run([need_program("node"), self._action / "github-action" / script], env)

    def _run(self, command, env):
        folder = tempfile.mkdtemp(dir=self._temp)
        files = {f"GITHUB_{name}": Path(folder, name) for name in _FILES}
        for file in files.values():
            file.touch()
        # It returns only when nothing holds the step's output.
        done = subprocess.run(
            [*self._wrapper, *command],
            env=self.env | env | files,
            cwd=self._program.cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT_S,
        )
        variables, outputs, paths, state, summary = (file.read_text() for file in files.values())
        self.env |= assignments(variables)
        self.env["PATH"] = ":".join([*paths.splitlines(), self.env["PATH"]])
        post_env = env | {f"STATE_{name}": value for name, value in assignments(state).items()}
        return Step(
            done.returncode, done.stdout, _commands(done.stdout), assignments(outputs), summary, post_env
        )


def assignments(text):
    blocks = re.findall(r"(?ms)^([\w-]+)(?:=([^\n]*)|<<(\w+)\n(.*?)\n\3)$", text)
    return {name: line or block for name, line, _, block in blocks}


def _commands(log):
    obeyed = re.sub(r"(?ms)^::stop-commands::([^\n]+)$.*?^::\1::$", "", log)
    found = re.findall(r"(?m)^\s*::([\w-]+).*?::(.*)$|##\[([\w-]+).*?\](.*)$", obeyed)
    return [(name or old_name, text or old_text) for name, text, old_name, old_text in found]
