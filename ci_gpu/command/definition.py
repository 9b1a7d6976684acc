"""Declares commands and runs them, from parsing the arguments to returning the exit status."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ci_gpu.command.invocation import Invocation
from ci_gpu.command.parser import add_settings, new_parser
from ci_gpu.model.errors import UserError
from ci_gpu.settings.given import resolve_settings

BAD_USAGE = 2

# The groups of settings that every command inside a job accepts, and that commands which start a sampler
# accept.
JOB_GROUPS = ("general", "job")
SAMPLER_GROUPS = (
    *JOB_GROUPS,
    "tick",
    "sampling",
    "logs",
    "devices",
    "endpoint",
    "spans",
    "stall-after",
    "time-limit",
    "ignore",
)

CommandFunction = Callable[[Invocation], int]
AddArguments = Callable[[argparse.ArgumentParser], None]
FindVariables = Callable[[Mapping[str, str]], Mapping[str, str]]


class Command(NamedTuple):
    """A command: its function, and the information needed to build its argument parser."""

    run: CommandFunction
    example: str  # for --help
    groups: tuple[str, ...] = ()  # the settings that the command accepts, as group or setting names
    add_arguments: AddArguments | None = None  # adds the arguments that are not settings
    # The command runs inside CI jobs, so an error is only a warning unless --strict.
    inside_jobs: bool = False
    error_status: int = 1  # the exit status after an error, unless `inside_jobs` is set
    exit_statuses: str = ""  # for --help, if the exit statuses need explaining
    more_variables: FindVariables | None = None  # returns extra variables, such as a CI plugin's options

    def execute(self, name: str, summary: str, argv: Sequence[str], environ: Mapping[str, str]) -> int:
        """Parses the arguments, runs the command, and returns its exit status."""
        if self.more_variables:
            environ = {**environ, **self.more_variables(environ)}
        call = Invocation(self._parser(name, summary).parse_args(argv), environ)
        try:
            return self.run(call) if self._read_settings(call) else BAD_USAGE
        except BrokenPipeError as error:
            if not call.job_argv:
                raise
            call.warn(describe_error(error))
        except Exception as error:
            call.warn(describe_error(error))
        return self._finish_after_error(call)

    def _parser(self, name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        if self.exit_statuses:
            description += f"\nExit status: {self.exit_statuses}."
        parser = new_parser(name, description, self.example)
        if self.add_arguments:
            self.add_arguments(parser)
        add_settings(parser, self.groups)
        return parser

    def _read_settings(self, call: Invocation) -> bool:
        """Fills `call.settings`, and warns about invalid settings.

        Returns whether the command can continue.
        """
        problems: list[str] = []
        call.settings = resolve_settings(call.environ, vars(call.args), self.groups, problems.append)
        if self.inside_jobs and not call.settings.strict:
            # Sources are not validated here, because the sampler reports unknown ones.
            for problem in problems:
                call.warn(f"{problem}; using the default")
            return True
        if call.settings.sources:
            from ci_gpu.devices.vendors import known_sources

            known_sources(call.settings.sources, problems.append)
        for problem in problems:
            call.warn(problem)
        return not problems

    def _finish_after_error(self, call: Invocation) -> int:
        """Returns the exit status after an error, first running the job's command if that is still due.

        If the job gave a command, status 0 must mean that the command ran and exited with 0.
        """
        if call.job_argv:
            # A gate must not run the command unless it has already answered yes and started the command.
            is_due = self.inside_jobs or call.job.was_started
            if is_due:
                return call.exit_status(call.job.finish(call.job_argv, call.environ))
        return call.exit_status() if self.inside_jobs else self.error_status


def command(
    example: str,
    groups: tuple[str, ...] = (),
    add_arguments: AddArguments | None = None,
    *,
    inside_jobs: bool = False,
    error_status: int = 1,
    exit_statuses: str = "",
    more_variables: FindVariables | None = None,
) -> Callable[[CommandFunction], Command]:
    """A decorator that turns a function into a `Command`. The arguments are the fields of `Command`."""
    return lambda run: Command(
        run, example, groups, add_arguments, inside_jobs, error_status, exit_statuses, more_variables
    )


def describe_error(error: Exception) -> str:
    """Returns the one-line message for an error that ended a command."""
    if isinstance(error, UserError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory for this"
    return f"internal error, please report it: {type(error).__name__}: {error}"
