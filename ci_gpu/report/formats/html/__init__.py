"""The report as one page that needs no network. Its text is in the HTML; scripts add charts and search."""

from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import TextIO

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from ci_gpu.model.units import format_duration_ns
from ci_gpu.report import names
from ci_gpu.report.formats.html.chart_data import packed_data
from ci_gpu.report.formats.html.links import Links
from ci_gpu.report.sections import changes as changes_wording
from ci_gpu.report.sections import host as host_wording
from ci_gpu.report.sections import wording
from ci_gpu.report.types import Report
from ci_gpu.version import __version__

_FOLDER = Path(__file__).parent
_SCRIPTS = (
    "common",
    "data",
    "view",
    "address",
    "painter",
    "plot",
    "chart",
    "overview",
    "readout",
    "timelines",
    "table",
    "main",
)


def write(report: Report, stream: TextIO) -> None:
    """The charts need a report that was loaded with its `series`."""
    values = {"labels": names.device_labels(report), "links": Links(report), "packed": packed_data(report)}
    stream.write(render_page("page.html", _SCRIPTS, report=report, **values))


def render_page(template: str, scripts: Sequence[str], **values: object) -> str:
    environment = Environment(
        loader=FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        duration=format_duration_ns,
        percent=wording.percent,
        shorten=names.shorten,
        size=wording.size,
    )
    environment.globals.update(
        names=names,
        wording=wording,
        host_wording=host_wording,
        changes_wording=changes_wording,
        version=__version__,
    )
    style = _source("page.css")
    script = _source(*(f"{name}.js" for name in scripts))
    return environment.get_template(template).render(
        **values,
        style=Markup(style),
        script=Markup(script),
        # A second guard behind escaping: the browser runs and fetches nothing but these two.
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}",
    )


def _source(*files: str) -> str:
    return "\n".join((_FOLDER / name).read_text(encoding="utf-8") for name in files)


def _digest(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
