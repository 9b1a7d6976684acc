"""Blocks: what a page says, apart from how it looks. The terminal, Markdown and HTML each draw all of them.

A job's report and the views across jobs are both made of blocks. All text is plain. In a sentence, names from
a job or a driver are in quotes (`phrasing.quoted`), so that a format can style them and keep them whole.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple
from urllib.parse import quote

from ci_gpu.model.findings import Level
from ci_gpu.report.types import Report, Stretch

_MAX_URL_CHARACTERS = 2000

Weight = Literal["lead", "essential", "optional", "detail"]
"""How much a section matters.

- lead: it opens the report.
- essential: it is always shown.
- optional: a job's log has it if there is room, and Markdown folds it.
- detail: a job's log leaves it out, and Markdown and HTML fold it.
"""


class Subject(NamedTuple):
    """What a sentence or a row is about. The HTML page links to it."""

    uuids: Sequence[str] = ()  # the devices, the most involved first
    when: Stretch | None = None
    tests: Sequence[str] = ()  # the tests' ids, the most involved first
    is_host: bool = False  # the host's chart shows it better than a device's


class Name(NamedTuple):
    """A name from a job or a driver, such as a test's id, as a table's cell or an item's heading."""

    text: str
    url: str | None = None
    subject: Subject | None = None

    @property
    def safe_url(self) -> str | None:
        """The URL, escaped so that it cannot break out of any markup. None unless it is HTTP(S)."""
        if self.url is None or not self.url.startswith(("https://", "http://")):
            return None
        return quote(self.url[:_MAX_URL_CHARACTERS], safe=":/?#=%+,;@", errors="replace")


Cell = Name | str  # a `str` is ci-gpu's own text, such as a figure


class Text(NamedTuple):
    """A paragraph."""

    words: str
    subject: Subject | None = None
    tone: Literal["plain", "warning", "aside"] = "plain"


class Bullets(NamedTuple):
    """A list of sentences."""

    items: Sequence[Text]


class Lines(NamedTuple):
    """Lines that are shown as they are, in a fixed-width font, such as a stack."""

    lines: Sequence[str]


class Table(NamedTuple):
    """A table. Its first column says what each row is."""

    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    subjects: Sequence[Subject] = ()  # what each row is about, if the rows are about the job's timeline

    @classmethod
    def of_columns(cls, columns: Mapping[str, Sequence[Cell]], subjects: Sequence[Subject] = ()) -> "Table":
        """Makes a table from each column's cells, by header."""
        return cls(list(columns), list(zip(*columns.values(), strict=True)), subjects)


class Item(NamedTuple):
    """An entry of a `Listing`: a name, and sentences about it."""

    name: Name
    sentences: Sequence[str]


class Listing(NamedTuple):
    """A list of named items."""

    items: Sequence[Item]


class Notice(NamedTuple):
    """A finding, as it is shown."""

    level: Level
    code: str
    text: Text


class Notices(NamedTuple):
    """A list of findings. Only the HTML page shows an empty one, to say that there is nothing to act on."""

    items: Sequence[Notice]


class Timelines(NamedTuple):
    """The charts of a report's devices, with their main figures."""

    report: Report
    is_small: bool  # as text, each device gets one line


class Section(NamedTuple):
    """Blocks under a title, which may be empty."""

    title: str
    blocks: Sequence["Block"]
    weight: Weight = "essential"
    is_failure: bool = False  # it says why the job failed
    name: str = ""  # its id on the HTML page; `sections_of` fills it in


Block = Text | Bullets | Lines | Table | Listing | Notices | Timelines | Section


class Room(NamedTuple):
    """How much a format has room for."""

    most_rows: int  # in a table or a list
    is_wide: bool  # a table may be wider than a terminal
    is_tight: bool = False  # every line counts
