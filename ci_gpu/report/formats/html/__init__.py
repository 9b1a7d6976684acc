"""Draws a job's report, or any other page of blocks, as one self-contained HTML file.

The entry points are `write` and `as_html`. blocks.html draws the blocks. A job's page also has the charts and
the table of tests in parts.html, which scripts fill in from the data that `chart_data` packs.
"""

from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace
from typing import TextIO

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from ci_gpu.model import phrasing
from ci_gpu.model.plain_text import plain
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report import names, ranks
from ci_gpu.report.blocks import Block, Room
from ci_gpu.report.formats.html.chart_data import packed_data
from ci_gpu.report.formats.html.links import Links
from ci_gpu.report.formats.html.table_of_tests import table_columns
from ci_gpu.report.sections import amounts, devices, headline, host, tests
from ci_gpu.report.sections.all_sections import sections_of
from ci_gpu.report.types import Report
from ci_gpu.version import __version__

_FOLDER = Path(__file__).parent
_ROOM = Room(most_rows=200, is_wide=True)
_WORDING = SimpleNamespace(
    amounts=amounts, devices=devices, headline=headline, host=host, ranks=ranks, tests=tests
)
# The scripts are concatenated in this order into one module, so they share their declarations.
_SCRIPTS = (
    "common",
    "data",
    "view",
    "address",
    "painter",
    "idle",
    "plot",
    "chart",
    "overview",
    "readout",
    "input",
    "timelines",
    "table",
    "main",
)


def write(report: Report, stream: TextIO) -> None:
    """Writes the report's page. The charts require a report built with `series=True`."""
    page = _render_page(
        "page.html",
        _SCRIPTS,
        title=phrasing.shorten(report.job.name or "GPU report"),
        report=report,
        sections=sections_of(report, _ROOM),
        labels=names.device_labels(report),
        links=Links(report),
        test_columns=table_columns(report),
        packed=packed_data(report),
    )
    stream.write(page)


def as_html(title: str, blocks: Sequence[Block]) -> str:
    """Draws a page of blocks alone."""
    return _render_page("plain_page.html", (), title=title, blocks=blocks, links=None)


def _render_page(template: str, scripts: Sequence[str], **values: object) -> str:
    """Fills one of this folder's templates with the values, the style sheet and the named scripts."""
    style = _source("page.css", "blocks.css")
    script = _source(*(f"{name}.js" for name in scripts))
    return (
        _environment()
        .get_template(template)
        .render(
            **values,
            style=Markup(style),
            script=Markup(script),
            # A second defence after escaping: the browser allows only this style sheet and this script.
            policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}",
        )
    )


@cache
def _environment() -> Environment:
    """Returns the Jinja environment. It is cached, because it holds the compiled templates."""
    environment = Environment(
        loader=FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(duration=format_duration_ns, shorten=phrasing.shorten, plain=plain, kind=_kind)
    # In a template, `say.tests.heaviest` is `ci_gpu.report.sections.tests.heaviest`.
    environment.globals.update(phrasing=phrasing, say=_WORDING, version=__version__)
    return environment


def _kind(block: Block) -> str:
    return type(block).__name__


def _source(*files: str) -> str:
    return "\n".join((_FOLDER / name).read_text(encoding="utf-8") for name in files)


def _digest(source: str) -> str:
    """The hash with which a Content-Security-Policy allows exactly this script or style sheet."""
    digest = b64encode(sha256(source.encode()).digest()).decode()
    return f"'sha256-{digest}'"
