"""A stand-in for Buildkite's agent. It sources each hook in a short-lived shell with a PTY of its own."""

import contextlib
import json
import os
import select
import subprocess
import sys
from typing import NamedTuple

from tests.ci.jobs import BUILDKITE
from tests.support.program import ROOT
from tests.support.waiting import TIMEOUT_S

# Like the agent's wrapper, it leaves the environment behind. Then it ends at once, and the PTY hangs up.
_WRAPPER = '. "$1"; status=$?; env -0 >"$2"; exit $status'
_AGENT_TOOL = """#!/bin/sh
call=$(mktemp "$AGENT_CALLS/$1-XXXXXX")
printf '%s\\n' "$@" >"$call"
case $1 in
  annotate) cat >>"$call" ;;
  artifact) IFS=';' && ls $3 >/dev/null ;;
  oidc) echo "token-$(ls "$AGENT_CALLS" | wc -l)" ;;
esac
"""
# The job's bootstrap is the parent of every hook. It takes one for each line of stdin.
_BOOTSTRAP = """
import json, os, pty, sys
for line in sys.stdin:
    argv, env = json.loads(line)
    pid, terminal = pty.fork()
    if pid == 0:
        os.execvpe(argv[0], argv, env)
    log = b""
    try:
        while chunk := os.read(terminal, 4096):
            log += chunk
    except OSError:  # nothing holds the PTY any more
        os.close(terminal)
    print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), log.decode()]), flush=True)
"""


class Hook(NamedTuple):
    status: int
    log: str


class Job:
    def __init__(
        self, program, hooks=ROOT / "buildkite-hooks/hooks", shell="sh", job_id="job-1", **variables
    ):
        self._hooks, self._shell = hooks, shell
        self._calls, self._dump = program.folder / f"calls-{job_id}", program.folder / f"env-{job_id}"
        self._calls.mkdir()
        (program.bin / "buildkite-agent").write_text(_AGENT_TOOL)
        (program.bin / "buildkite-agent").chmod(0o755)
        self.env = {name: value for name, value in program.env.items() if name != "CI_GPU_DIR"} | BUILDKITE
        self.env |= {"BUILDKITE_JOB_ID": job_id, "AGENT_CALLS": str(self._calls), **variables}
        self.env |= {"BUILDKITE_AGENT_ACCESS_TOKEN": "agent-secret", "BUILDKITE_AGENT_PID": str(os.getpid())}
        self.options = None
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-c", _BOOTSTRAP]
        self.bootstrap = subprocess.Popen(command, env=program.env, cwd=program.cwd, text=True, **pipes)

    def begin(self, **options):
        """With no options, the hooks are the agent's own."""
        self.options = {name.replace("_", "-"): value for name, value in options.items()}
        return self.hook("pre-command")

    def end(self, exit_status=0):
        """The last two hooks, as one."""
        self.env["BUILDKITE_COMMAND_EXIT_STATUS"] = str(exit_status)
        first, last = self.hook("post-command"), self.hook("pre-exit")
        # Where no hook has failed, the agent ends the job with the variable's value.
        status = int(self.env["BUILDKITE_COMMAND_EXIT_STATUS"]) if exit_status == 0 else 0
        return Hook(last.status or first.status or status, first.log + last.log)

    def hook(self, name):
        own = {"BUILDKITE_PLUGIN_CONFIGURATION": json.dumps(self.options)} if self.options else {}
        done = self._run(
            [self._shell, "-euc", _WRAPPER, "wrapper", self._hooks / name, self._dump], self.env | own
        )
        with contextlib.suppress(FileNotFoundError):
            after = dict(entry.split("=", 1) for entry in self._dump.read_text().split("\0")[:-1])
            if done.status == 0:  # the agent drops the exports of a hook that fails
                self.env = {name: value for name, value in after.items() if name not in own}
            self._dump.unlink()
        return done

    def command(self, script):
        return self._run(["sh", "-ec", script], self.env)

    def calls(self, name):
        """Each call of `buildkite-agent NAME`: its arguments, a line each, and then any annotation."""
        return [path.read_text() for path in self._calls.glob(f"{name}-*")]

    def _run(self, argv, env):
        print(json.dumps([list(map(str, argv)), env]), file=self.bootstrap.stdin, flush=True)
        assert select.select([self.bootstrap.stdout], [], [], TIMEOUT_S)[0], "something holds the PTY"
        return Hook(*json.loads(self.bootstrap.stdout.readline()))
