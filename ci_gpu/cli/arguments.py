"""The kinds of argument that the gates, `compare` and `rank` share."""

import argparse

from ci_gpu.cli.common import argument_type
from ci_gpu.model.errors import UserError
from ci_gpu.model.units import parse_percent, parse_share


def parse_format(text: str) -> str:
    return {"md": "markdown", "txt": "text", "htm": "html"}.get(name := text.strip().lower(), name)


def parse_count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise UserError("expected a whole number, 1 or more")
    return int(text)


PERCENT = argument_type(parse_percent)
SHARE = argument_type(parse_share)
COUNT = argument_type(parse_count)


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", dest="format", action="store_const", const="json", help="answer in JSON")
