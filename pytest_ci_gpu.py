"""The pytest plugin that provides `--ci-gpu`.

pytest loads this module whenever ci-gpu is installed in the same environment. It never imports the name
`ci_gpu`, because the job's path may contain an unrelated module of that name, as vLLM's does.
"""

import importlib
import json
import os
import sys
from subprocess import DEVNULL, TimeoutExpired, run
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

_ROOT = os.path.dirname(os.path.abspath(__file__))
_COMMAND = f"import sys; sys.path.insert(0, {_ROOT!a}); from ci_gpu.__main__ import main; main()"
_PACKAGE = "pytest_ci_gpu_marks"  # a collision-free name under which the ci_gpu folder is imported
_TIMEOUT_S = 600


def pytest_addoption(parser: "pytest.Parser") -> None:
    """Adds `--ci-gpu` to pytest's options."""
    parser.getgroup("ci-gpu").addoption(
        "--ci-gpu", action="store_true", help="sample the GPUs, and give each test its own figures"
    )


def pytest_sessionstart(session: "pytest.Session") -> None:
    """Starts sampling if `--ci-gpu` is given, and loads the plugin that marks tests if it is needed.

    That plugin is needed when a sampler is receiving marks, or when a group of a plan must be selected.
    """
    # xdist starts its workers after this, and they inherit the variables.
    if _should_sample(session.config):
        session.config.pluginmanager.register(SessionSampler())
    if os.environ.get("CI_GPU_INBOX") or os.environ.get("CI_GPU_PLAN_GROUP"):
        package = sys.modules.setdefault(_PACKAGE, ModuleType(_PACKAGE))
        package.__path__ = [os.path.join(_ROOT, "ci_gpu")]
        importlib.import_module(f"{_PACKAGE}.pytest_plugin").pytest_sessionstart(session)


def _should_sample(config: "pytest.Config") -> bool:
    is_xdist_worker = hasattr(config, "workerinput")
    if is_xdist_worker or config.getoption("collectonly"):
        return False
    return bool(config.getoption("ci_gpu"))


class SessionSampler:
    """A pytest plugin that joins the job's sampler, or starts a sampler for the session.

    It runs `ci-gpu` commands to do so, so that the sampler is not a child process of pytest.
    """

    def __init__(self) -> None:
        self._original_environ = dict(os.environ)
        self._messages = ""
        stdout = self._run_command("cannot sample", "pytest-start", f"--pid={os.getpid()}")
        # Parse only the last line, because the job's sitecustomize may print to stdout too.
        answer = json.loads(stdout.rpartition("\n")[2]) if stdout.endswith("}") else {}
        self._exported: dict[str, str] = answer.get("variables", {})
        self._owns_sampler: bool = answer.get("is_own", False)
        os.environ.update(self._exported)

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        """Stops a sampler that this session has started."""
        if self._owns_sampler:
            flags = (f"--dir={self._exported['CI_GPU_DIR']}", f"--exit-status={exitstatus:d}")
            self._run_command("cannot finish the recording", "stop", *flags)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        """Shows ci-gpu's summary and warnings as a section of pytest's terminal summary."""
        if self._messages:
            terminalreporter.section("ci-gpu")
            terminalreporter.write(self._messages)

    def pytest_unconfigure(self) -> None:
        """Restores the environment variables, for a program that continues after calling pytest."""
        for name in self._exported:
            os.environ.pop(name, None)
            if name in self._original_environ:
                os.environ[name] = self._original_environ[name]

    def _run_command(self, if_it_fails: str, *args: str) -> str:
        """Runs a ci-gpu command, and returns its stdout. Its stderr is kept for the summary."""
        try:
            done = run(
                [sys.executable, "-c", _COMMAND, *args],
                env=self._original_environ,
                stdin=DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_TIMEOUT_S,
            )
        except (OSError, TimeoutExpired) as error:
            self._messages += f"ci-gpu: {if_it_fails}: {type(error).__name__}\n"
            return ""
        self._messages += done.stderr
        return done.stdout
