"""`pytest --ci-gpu`. Every pytest beside an installed ci-gpu loads this.

It imports nothing by the name `ci_gpu`, which on the job's path may be another module, as it is in vLLM.
"""

import importlib
import json
import os
import sys
from subprocess import DEVNULL, TimeoutExpired, run
from types import ModuleType
from typing import Any

_ROOT = os.path.dirname(os.path.abspath(__file__))
_COMMAND = f"import sys; sys.path.insert(0, {_ROOT!a}); from ci_gpu.__main__ import main; main()"
_PACKAGE = "pytest_ci_gpu_marks"  # ci-gpu's folder, under a name that is sure to be free
_TIMEOUT_S = 600


def pytest_addoption(parser: Any) -> None:
    parser.getgroup("ci-gpu").addoption(
        "--ci-gpu", action="store_true", help="sample the GPUs, and give each test its own figures"
    )


def pytest_sessionstart(session: Any) -> None:
    config = session.config
    # xdist starts its workers after this, and they inherit the variables.
    if config.getoption("ci_gpu") and not (hasattr(config, "workerinput") or config.getoption("collectonly")):
        config.pluginmanager.register(Sampling())
    if os.environ.get("CI_GPU_INBOX") or os.environ.get("CI_GPU_PLAN_GROUP"):
        package = sys.modules.setdefault(_PACKAGE, ModuleType(_PACKAGE))
        package.__path__ = [os.path.join(_ROOT, "ci_gpu")]
        importlib.import_module(f"{_PACKAGE}.pytest_plugin").pytest_sessionstart(session)


class Sampling:
    """Joins the job's sampler, or has one for the session. Commands start it, so it is no child of pytest."""

    def __init__(self) -> None:
        self._environ = dict(os.environ)
        self._said = ""
        answer = json.loads(self._run("cannot sample", "pytest-start", f"--pid={os.getpid()}") or "{}")
        self._exported: dict[str, str] = answer.get("variables", {})
        self._owns_sampler: bool = answer.get("is_own", False)
        os.environ.update(self._exported)

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if self._owns_sampler:
            flags = (f"--dir={self._exported['CI_GPU_DIR']}", f"--exit-status={exitstatus:d}")
            self._run("cannot finish the recording", "stop", *flags)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._said:
            terminalreporter.section("ci-gpu")
            terminalreporter.write(self._said)

    def pytest_unconfigure(self) -> None:
        for name in self._exported:
            os.environ.pop(name, None)
            if name in self._environ:
                os.environ[name] = self._environ[name]

    def _run(self, if_it_fails: str, *args: str) -> str:
        try:
            done = run(
                [sys.executable, "-c", _COMMAND, *args],
                env=self._environ,
                stdin=DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_TIMEOUT_S,
            )
        except (OSError, TimeoutExpired) as error:
            self._said += f"ci-gpu: {if_it_fails}: {type(error).__name__}\n"
            return ""
        self._said += done.stderr
        return done.stdout.rpartition("\n")[2] if done.stdout.endswith("}") else ""
