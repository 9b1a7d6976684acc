"""The state of one call of a command: its arguments, variables, settings and warnings."""

import argparse
import contextlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from ci_gpu.model.errors import UserError
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.messages import say

if TYPE_CHECKING:
    from ci_gpu.sidecar.job_command import JobCommand


class Invocation:
    """One call of a command."""

    def __init__(self, args: argparse.Namespace, environ: Mapping[str, str]) -> None:
        self.args = args
        self.environ = environ
        self.settings = Settings()
        self.has_warned = False  # a command also sets it when a warning reaches the user by another way
        self._warnings: set[str] = set()

    @property
    def job_argv(self) -> list[str]:
        """The job's own command, which follows `--`. It is empty if there is none."""
        return getattr(self.args, "command", [])

    @cached_property
    def job(self) -> "JobCommand":
        """The runner of `job_argv`. From its first use on, signals are kept for that command."""
        from ci_gpu.sidecar.job_command import JobCommand

        return JobCommand()

    def warn(self, message: str) -> None:
        """Prints a warning to stderr, unless this call has printed it already."""
        self.has_warned = True
        if message not in self._warnings:
            self._warnings.add(message)
            say(message)

    @contextlib.contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """Turns any error in the block into a warning that begins with `what`.

        It is for ci-gpu's own work around a job's command, which must run whatever goes wrong.
        """
        try:
            yield
        except (UserError, OSError) as error:
            self.warn(f"{what}: {error}")
        except Exception as error:
            self.warn(f"{what}: {type(error).__name__}: {error}")

    def exit_status(self, job_status: int = 0) -> int:
        """Gives the status of a command inside a job: the job's failure, or 1 for a warning if --strict."""
        if job_status:
            return job_status
        return 1 if self.settings.strict and self.has_warned else 0
