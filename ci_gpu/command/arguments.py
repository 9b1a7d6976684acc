"""The kinds of argument that several commands share."""

import argparse
from collections.abc import Callable
from typing import Any, TypeVar

from ci_gpu.model.errors import UserError
from ci_gpu.model.units import parse_duration_s, parse_percent, parse_share, parse_size_bytes

_Value = TypeVar("_Value")
_FORMAT_SYNONYMS = {"md": "markdown", "txt": "text", "htm": "html"}
_PID_LIMIT = 1 << 31


def argument_type(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """Adapts a parser that raises UserError for use as argparse's `type=`."""

    def convert(text: str) -> _Value:
        try:
            return parse(text)
        except UserError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _parse_count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise UserError("expected a whole number, 1 or more")
    return int(text)


def _parse_pid(text: str) -> int:
    if not text.strip().isdecimal() or int(text) >= _PID_LIMIT:
        raise UserError("expected a process id")
    return int(text)


COUNT = argument_type(_parse_count)
DURATION_S = argument_type(parse_duration_s)
PERCENT = argument_type(parse_percent)
PID = argument_type(_parse_pid)
SHARE = argument_type(parse_share)
SIZE_BYTES = argument_type(parse_size_bytes)


def parse_format(text: str) -> str:
    """Returns the canonical name of an output format, given any spelling of it or its file extension."""
    name = text.strip().lower()
    return _FORMAT_SYNONYMS.get(name, name)


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--json`, which sets `args.format`."""
    parser.add_argument("--json", dest="format", action="store_const", const="json", help="answer in JSON")


def add_job_pid_argument(parser: argparse.ArgumentParser) -> None:
    """Adds the `--pid` by which an integration names the process to watch."""
    parser.add_argument("--pid", type=PID, required=True, help="lasts as long as the job; 0 for none")


def add_command_argument(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    """Adds the job's command as an argument: everything after `--`, or from the first non-option word on."""

    class TakeCommand(argparse.Action):
        def __call__(self, _: object, namespace: argparse.Namespace, words: Any, __: object = None) -> None:
            has_dashes = words[:1] == ["--"]
            namespace.command = words[1:] if has_dashes else words
            is_expected = required or has_dashes
            if is_expected and not namespace.command:
                parser.error("give a command after --")

    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        action=TakeCommand,
        metavar="-- CMD..." if required else "[-- CMD...]",
        help="the command to run, whose exit status is passed on",
    )
