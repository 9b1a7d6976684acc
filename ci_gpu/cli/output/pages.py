"""Prints a page of tables, as `compare`, `overview`, `plan` and `rank` do."""

import argparse
import io
import sys
from collections.abc import Iterable, Sequence

from ci_gpu.command.arguments import COUNT, parse_format
from ci_gpu.fleet.page import Block, as_html, as_markdown, as_text


def add_page_arguments(parser: argparse.ArgumentParser, formats: Sequence[str], rows: int = 20) -> None:
    """Adds `--format`, and `--top` with `rows` as its default."""
    parser.add_argument("--format", type=parse_format, choices=formats, default="text", help="default: text")
    parser.add_argument(
        "--top",
        type=COUNT,
        default=rows,
        metavar="N",
        help=f"rows in a table, but for JSON and CSV (default: {rows})",
    )


def prepare_stdout(format_name: str) -> None:
    """Sets stdout's encoding: the terminal's own for text, and UTF-8 for the other formats."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if format_name == "text" else "utf-8", errors="replace")


def print_page(format_name: str, blocks: Iterable[Block], title: str = "") -> None:
    """Prints the blocks as text, Markdown or HTML. Only HTML shows the title."""
    if format_name == "html":
        page = as_html(title, list(blocks))
    elif format_name == "markdown":
        page = as_markdown(list(blocks))
    else:
        page = as_text(list(blocks))
    print(page, flush=True)
