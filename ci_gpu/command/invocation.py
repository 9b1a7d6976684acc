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
    """The state of one call of a command, which is passed to the command's function."""

    def __init__(self, args: argparse.Namespace, environ: Mapping[str, str]) -> None:
        self.args = args
        self.environ = environ
        self.settings = Settings()
        self.has_warned = False  # commands also set this when a warning reaches the user without `warn`
        self._warnings: set[str] = set()

    @property
    def job_argv(self) -> list[str]:
        """The job's own command, which follows `--`. It is empty if there is none."""
        return getattr(self.args, "command", [])

    @cached_property
    def job(self) -> "JobCommand":
        """The object that runs `job_argv`. After the first access, signals are held for the job's command."""
        from ci_gpu.sidecar.job_command import JobCommand

        return JobCommand()

    def warn(self, message: str) -> None:
        """Prints a warning to stderr, unless this call has printed it already."""
        self.has_warned = True
        if message not in self._warnings:
            self._warnings.add(message)
            say(message)

    @contextlib.contextmanager
    def warning_on_error(self, what: str) -> Iterator[None]:
        """Turns any error in the block into a warning that begins with `what`.

        Use it for ci-gpu's own work before and after the job's command, because that command must run even if
        ci-gpu fails.
        """
        try:
            yield
        except (UserError, OSError) as error:
            self.warn(f"{what}: {error}")
        except Exception as error:
            self.warn(f"{what}: {type(error).__name__}: {error}")

    def exit_status(self, job_status: int = 0) -> int:
        """Returns the exit status for a command inside a job.

        That is `job_status` if the job failed, 1 if there was a warning under --strict, and otherwise 0.
        """
        if job_status:
            return job_status
        return 1 if self.settings.strict and self.has_warned else 0
