"""A job of GitHub's whose steps are the Action's commands, called in the test's own process."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.ci.github.runner import assignments
from tests.ci.in_process import ci_gpu, record_job
from tests.ci.jobs import GITHUB


class HookResult(NamedTuple):
    status: int
    log: str
    warnings: str
    outputs: dict
    summary: str


class InProcessJob:
    """A keyword of a step is an input of the Action."""

    def __init__(self, program, **variables):
        self._temp = tempfile.mkdtemp(prefix="runner-", dir=program.folder)
        self.env = program.env | GITHUB | {"RUNNER_TEMP": self._temp, "CI_GPU_DIR": f"{self._temp}/recording"}
        self.env |= variables

    def start(self, **inputs):
        """The first step, but for its sampler. `record` stands in for that."""
        done = self.step("github-start --pid 0", disabled="true", **inputs)
        del self.env["CI_GPU_DISABLED"]
        return done

    def record(self, size_gib, test="test_attention", exit_status=0):
        record_job(self.env, size_gib, test, exit_status)

    def step(self, command_line, **inputs):
        folder = tempfile.mkdtemp(dir=self._temp)
        files = {f"GITHUB_{name}": Path(folder, name) for name in ("ENV", "OUTPUT", "STEP_SUMMARY")}
        for file in files.values():
            file.touch()
        options = {f"CI_GPU_{name.upper()}": text for name, text in inputs.items() if text}
        paths = {name: str(file) for name, file in files.items()}
        status, log, warnings = ci_gpu(command_line, self.env | options | paths)
        variables, outputs, summary = (file.read_text() for file in files.values())
        self.env |= assignments(variables)
        assert "signed-secret" not in log + warnings + summary
        return HookResult(status, log, warnings, assignments(outputs), summary)
