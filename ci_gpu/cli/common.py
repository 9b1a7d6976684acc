"""What all commands share: settings as flags, help with an example, and how warnings are given."""

import argparse
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from ci_gpu.cli import no_effect
from ci_gpu.model.errors import UserError
from ci_gpu.model.plain_text import plain
from ci_gpu.settings.declarations import SETTINGS, Setting, Settings, resolve_settings
from ci_gpu.system.messages import say

if TYPE_CHECKING:
    from ci_gpu.sidecar.job_command import JobCommand

_T = TypeVar("_T")

JOB_GROUPS = ("general", "job")
SAMPLER_GROUPS = (*JOB_GROUPS, "tick", "sampling", "devices", "endpoint", "spans", "stall-after", "ignore")


class Invocation:
    """One call of a command."""

    def __init__(self, args: argparse.Namespace, environ: Mapping[str, str]) -> None:
        self.args = args
        self.environ = environ
        self.settings = Settings()
        self.warnings: list[str] = []

    @cached_property
    def job(self) -> "JobCommand":
        """The runner of `args.command`. From its first use on, signals are kept for that command."""
        from ci_gpu.sidecar.job_command import JobCommand

        return JobCommand()

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            say(message)

    @contextlib.contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """For ci-gpu's own work around a job's command, which must run whatever goes wrong."""
        try:
            yield
        except (UserError, OSError) as error:
            self.warn(f"{what}: {error}")
        except Exception as error:
            self.warn(f"{what}: {type(error).__name__}: {error}")

    def status(self) -> int:
        """For a command inside a job: a warning is a failure only under --strict."""
        return int(self.settings.strict and bool(self.warnings))


Run = Callable[[Invocation], int]


class Command(NamedTuple):
    """A command's function, and what its parser is built from."""

    run: Run
    example: str
    groups: tuple[str, ...] = ()  # the settings that it uses, by group or by name
    add_arguments: Callable[[argparse.ArgumentParser], None] | None = None
    inside_jobs: bool = False  # an error is one warning and no failure, unless --strict
    error_status: int = 1  # after a UserError, outside jobs
    samples: bool = False  # it starts a sampler

    def execute(self, name: str, summary: str, argv: Sequence[str], environ: Mapping[str, str]) -> int:
        """Parses the arguments, runs the command, and returns its exit status."""
        call = Invocation(self._parser(name, summary).parse_args(argv), environ)
        job_argv = getattr(call.args, "command", None)
        try:
            if not self._read_settings(call):
                return 2
            if self.samples:
                no_effect.tell_unused_by_sampler(call, name, self.groups)
            return self.run(call)
        except Exception as error:
            if isinstance(error, BrokenPipeError) and not job_argv:
                raise
            call.warn(describe_error(error))
        # Status 0 must mean that the job's command ran and ended with 0. A gate runs it only after a yes.
        if job_argv and (self.inside_jobs or call.job.was_started):
            status = call.job.finish(job_argv, environ)
            return status or call.status()
        return call.status() if self.inside_jobs else self.error_status

    def _read_settings(self, call: Invocation) -> bool:
        """Returns whether the command can go on."""
        bad: list[str] = []
        call.settings = resolve_settings(call.environ, vars(call.args), self.groups, bad.append)
        carry_on = self.inside_jobs and not call.settings.strict
        if call.settings.sources and not carry_on:  # else the sampler tells of it
            from ci_gpu.devices.vendors import known_sources

            known_sources(call.settings.sources, bad.append)
        for message in bad:
            call.warn(message + ("; using the default" if carry_on else ""))
        return carry_on or not bad

    def _parser(self, name: str, summary: str) -> argparse.ArgumentParser:
        parser = _Parser(
            prog=f"ci-gpu {name}",
            description=summary[0].upper() + summary[1:] + ".",
            epilog="example:\n  " + self.example.replace("\n", "\n  "),
            formatter_class=_Formatter,
            allow_abbrev=False,
        )
        if self.add_arguments:
            self.add_arguments(parser)
        group = parser.add_argument_group("settings (each is also a variable: --foo-bar is CI_GPU_FOO_BAR)")
        for setting in SETTINGS:
            if setting.is_among(self.groups):
                _add_setting(group, setting)
        return parser


def _add_setting(group: "argparse._ArgumentGroup", setting: Setting) -> None:
    field = setting.field
    if setting.metavar:
        group.add_argument(setting.flag, dest=field, metavar=setting.metavar, help=setting.description)
        return
    group.add_argument(setting.flag, dest=field, action="store_const", const="on", help=setting.description)
    shown = "turn that off" if setting.default else argparse.SUPPRESS
    group.add_argument(f"--no-{setting.name}", dest=field, action="store_const", const="off", help=shown)


def describe_error(error: Exception) -> str:
    """The line that tells the user of an error that ended a command."""
    if isinstance(error, UserError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory for this"
    return f"internal error, please report it: {type(error).__name__}: {error}"


def command(*fields: Any, **options: Any) -> Callable[[Run], Command]:
    """Makes a function a Command, with these as its other fields."""
    return lambda run: Command(run, *fields, **options)


class _Parser(argparse.ArgumentParser):
    """Its errors repeat what was typed, which must stay text in a CI log."""

    def error(self, message: str) -> NoReturn:
        super().error(plain(message))


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """Keeps the usage, which also heads every error, to one line. argparse's lists each of 25 settings."""

    def __init__(self, prog: str) -> None:
        # A fixed width keeps argparse from importing shutil and its compression libraries.
        super().__init__(prog, width=80)

    def add_usage(self, usage: str | None, actions: Iterable[argparse.Action], *_: Any, **__: Any) -> None:
        words = ["%(prog)s [options]"]
        for action in actions:
            if not action.option_strings:
                shape = {"*": "[{}...]", "+": "{}..."}.get(str(action.nargs), "{}")
                words.append(shape.format(action.metavar))
            elif action.required:
                words.append(f"{action.option_strings[0]} {action.metavar}")
        super().add_usage(" ".join(words), [], [])


def argument_type(parse: Callable[[str], _T]) -> Callable[[str], _T]:
    """Makes one of the parsers in `units` fit for argparse's `type=`."""

    def convert(text: str) -> _T:
        try:
            return parse(text)
        except UserError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def add_command_argument(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    """`args.command` is all that follows `--`, or the first word that is no option."""

    class TakeCommand(argparse.Action):
        def __call__(self, _: object, namespace: argparse.Namespace, values: Any, __: object = None) -> None:
            namespace.command = values[1:] if values[:1] == ["--"] else values
            if (required or values) and not namespace.command:
                parser.error("give a command after --")

    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        action=TakeCommand,
        metavar="-- CMD..." if required else "[-- CMD...]",
        help="the command to run, whose exit status is passed on",
    )


def parse_pid(text: str) -> int:
    if not text.strip().isdecimal() or int(text) >= 1 << 31:
        raise argparse.ArgumentTypeError("expected a process id")
    return int(text)
