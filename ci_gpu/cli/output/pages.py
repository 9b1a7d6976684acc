"""Prints a page of tables, as `compare`, `overview`, `plan` and `rank` do."""

import argparse
import io
import sys
from collections.abc import Iterable, Sequence

from ci_gpu.command.arguments import COUNT, parse_format
from ci_gpu.report.blocks import Block
from ci_gpu.report.formats.markdown import as_markdown
from ci_gpu.report.formats.text_blocks import as_text


def add_page_arguments(parser: argparse.ArgumentParser, formats: Sequence[str], rows: int = 20) -> None:
    """Adds `--format`, and `--top` with `rows` as its default."""
    parser.add_argument("--format", type=parse_format, choices=formats, default="text", help="default: text")
    add_top_argument(parser, rows)


def add_top_argument(parser: argparse.ArgumentParser, rows: int) -> None:
    """Adds `--top`, with `rows` as its default."""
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


def page_text(format_name: str, blocks: Iterable[Block], title: str = "") -> str:
    """Draws the blocks as text, Markdown or HTML. Only HTML shows the title."""
    if format_name == "html":
        from ci_gpu.report.formats.html import as_html  # only HTML needs Jinja

        return as_html(title, list(blocks))
    return as_markdown(blocks) if format_name == "markdown" else as_text(blocks)


def print_page(format_name: str, blocks: Iterable[Block], title: str = "") -> None:
    """Prints what `page_text` returns."""
    print(page_text(format_name, blocks, title), flush=True)
