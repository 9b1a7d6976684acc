"""Renders a page of tables, lists and notes as terminal text, Markdown or HTML."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple
from urllib.parse import quote

from ci_gpu.model.plain_text import plain
from ci_gpu.report.formats.markdown_text import code, escape, sentence, table
from ci_gpu.report.names import shorten

_MAX_NAME_CHARACTERS = 60  # Applies only to terminal text.
_MAX_URL_CHARACTERS = 2000


class Table(NamedTuple):
    """A table with a title.

    The first cell of each row is a user-supplied name. The other cells are text that ci-gpu generates.
    """

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    urls: Sequence[str | None] = ()  # The link target of each row's name.

    def linked_rows(self) -> Iterator[tuple[Sequence[str], str | None]]:
        """Yields each row with the URL that its name links to, or with None if there is no safe URL."""
        return zip_longest(self.rows, map(safe_url, self.urls))


class Item(NamedTuple):
    """An entry in a `Listing`: a user-supplied name, and sentences about it."""

    name: str
    url: str | None
    sentences: Sequence[str]


class Listing(NamedTuple):
    """A list of items under a title."""

    title: str
    items: Sequence[Item]


Block = Table | Listing | str  # A `str` is a plain-text note, with any names in double quotes.


def safe_url(url: str | None) -> str | None:
    """Escapes a URL so that it cannot break out of the surrounding markup. None unless it is HTTP(S)."""
    if url is None or not url.startswith(("https://", "http://")):
        return None
    return quote(url[:_MAX_URL_CHARACTERS], safe=":/?#=%+,;@", errors="replace")


def as_text(blocks: Sequence[Block]) -> str:
    """Renders the blocks as text for a terminal or a log."""
    return "\n\n".join("\n".join(map(plain, _text_lines(block))) for block in blocks)


def as_markdown(blocks: Sequence[Block]) -> str:
    """Renders the blocks as Markdown. User-supplied names are never interpreted as markup."""
    return "\n\n".join(map(_markdown, blocks))


def as_html(title: str, blocks: Sequence[Block]) -> str:
    """Renders the blocks as one HTML file."""
    from ci_gpu.report.formats.html import render_page  # Imported here, because only HTML needs Jinja.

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
    """Yields a table's lines, with names aligned left and the other cells aligned right."""
    rows = [block.headers]
    urls: list[str | None] = [None]
    for (name, *cells), url in block.linked_rows():
        rows.append([shorten(name, _MAX_NAME_CHARACTERS), *cells])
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
