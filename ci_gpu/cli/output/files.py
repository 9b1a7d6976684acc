"""`--output` and `--format`, for the commands that write to stdout or to a file."""

import argparse
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TextIO

from ci_gpu.command.arguments import parse_format
from ci_gpu.model.errors import UserError

STDOUT = "-"


def add_output_arguments(parser: argparse.ArgumentParser, formats: Sequence[str]) -> None:
    """Adds `--format` and `--output`."""
    parser.add_argument(
        "--format", type=parse_format, choices=formats, help="default: by the ending of FILE, else text"
    )
    parser.add_argument(
        "--output", "-o", default=STDOUT, metavar="FILE", help="write to this file, not to stdout"
    )


def chosen_format(args: argparse.Namespace, formats: Sequence[str]) -> str:
    """The format that `--format` names, or else the ending of `--output`, or else text."""
    if args.format:
        return str(args.format)
    ending = parse_format(os.path.splitext(args.output)[1].removeprefix("."))
    return ending if ending in formats else "text"


@contextlib.contextmanager
def output_file(path: str) -> Iterator[TextIO]:
    """Opens a file for writing, and makes its folder. Raises UserError if it cannot be written."""
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "w", encoding="utf-8") as stream:
            yield stream
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
