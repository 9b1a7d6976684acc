"""Lays a page of tables, lists and notes out for a terminal, as Markdown or as HTML."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple
from urllib.parse import quote

from ci_gpu.model.plain_text import plain
from ci_gpu.report.formats.markdown_text import code, escape, sentence, table
from ci_gpu.report.names import shorten

_MOST_NAME_CHARACTERS = 60  # in a terminal
_MOST_URL_CHARACTERS = 2000


class Table(NamedTuple):
    """A table under a title.

    The first cell of a row is a name that a user gave. The others are ci-gpu's own words and figures.
    """

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    urls: Sequence[str | None] = ()  # of the names

    def linked_rows(self) -> Iterator[tuple[Sequence[str], str | None]]:
        """Yields each row with the URL that its name links to, if it has a safe one."""
        return zip_longest(self.rows, map(safe_url, self.urls))


class Item(NamedTuple):
    """An entry of a listing: a name that a user gave, and sentences about it."""

    name: str
    url: str | None
    sentences: Sequence[str]


class Listing(NamedTuple):
    """A list of items under a title."""

    title: str
    items: Sequence[Item]


Block = Table | Listing | str  # a note or a sentence is plain text, with names in double quotes


def safe_url(url: str | None) -> str | None:
    """Escapes a URL so that it cannot end the markup that it stands in. None unless it is a web page's."""
    if url is None or not url.startswith(("https://", "http://")):
        return None
    return quote(url[:_MOST_URL_CHARACTERS], safe=":/?#=%+,;@", errors="replace")


def as_text(blocks: Sequence[Block]) -> str:
    """Lays the blocks out for a terminal or a log."""
    return "\n\n".join("\n".join(map(plain, _text_lines(block))) for block in blocks)


def as_markdown(blocks: Sequence[Block]) -> str:
    """Lays the blocks out as Markdown, in which users' names stay text."""
    return "\n\n".join(map(_markdown, blocks))


def as_html(title: str, blocks: Sequence[Block]) -> str:
    """Lays the blocks out as one HTML file."""
    from ci_gpu.report.formats.html import render_page  # only this format needs Jinja

    return render_page("blocks.html", (), title=title, blocks=blocks, safe_url=safe_url)


def _text_lines(block: Block) -> list[str]:
    if isinstance(block, str):
        return [block]
    if isinstance(block, Listing):
        return [block.title, *_listing_lines(block)]
    return [block.title, *_table_lines(block)]


def _listing_lines(listing: Listing) -> Iterator[str]:
    for item in listing.items:
        yield _with_url(f"  {shorten(item.name)}", safe_url(item.url))
        yield from (f"    {text}" for text in item.sentences)


def _table_lines(block: Table) -> Iterator[str]:
    """Names are aligned on the left, and figures on the right."""
    rows = [block.headers]
    urls: list[str | None] = [None]
    for (name, *cells), url in block.linked_rows():
        rows.append([shorten(name, _MOST_NAME_CHARACTERS), *cells])
        urls.append(url)
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for (name, *cells), url in zip(rows, urls, strict=True):
        padded = [name.ljust(name_width), *map(str.rjust, cells, widths)]
        yield _with_url("  " + "  ".join(padded), url)


def _with_url(line: str, url: str | None) -> str:
    return f"{line}  {url}" if url else line.rstrip()


def _markdown(block: Block) -> str:
    if isinstance(block, str):
        return sentence(block)
    if isinstance(block, Listing):
        body = "\n".join(map(_markdown_item, block.items))
    else:
        rows = [[_link(name, url), *map(escape, cells)] for (name, *cells), url in block.linked_rows()]
        body = table(block.headers, rows)
    return f"#### {escape(block.title)}\n\n{body}"


def _markdown_item(item: Item) -> str:
    lines = [f"- {_link(item.name, safe_url(item.url))}"]
    lines += [f"  - {sentence(text)}" for text in item.sentences]
    return "\n".join(lines)


def _link(name: str, url: str | None) -> str:
    return f"[{code(name)}]({url})" if url else code(name)
