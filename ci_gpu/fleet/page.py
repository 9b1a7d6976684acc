"""Tables, lists and notes, laid out for a terminal, as Markdown or as HTML."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote

from ci_gpu.model.plain_text import plain
from ci_gpu.report.formats.markdown_text import code, escape, sentence, table
from ci_gpu.report.names import shorten

_MOST_NAME_CHARACTERS = 60  # in a terminal


class Table(NamedTuple):
    """The first cell of a row is a name that a user gave. The others are ci-gpu's own words and figures."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    urls: Sequence[str | None] = ()  # of the names

    def linked_rows(self) -> Iterator[tuple[Sequence[str], str | None]]:
        return zip(self.rows, map(safe_url, self.urls or [None] * len(self.rows)), strict=True)


class Item(NamedTuple):
    """A name that a user gave, and sentences about it."""

    name: str
    url: str | None
    sentences: Sequence[str]


class Listing(NamedTuple):
    """Items under a title."""

    title: str
    items: Sequence[Item]


Block = Table | Listing | str  # a note or a sentence is plain text, with names in double quotes


def safe_url(url: str | None) -> str | None:
    """One that leads to a web page, and cannot end the markup that it stands in."""
    is_web = url and url.startswith(("https://", "http://"))
    return quote(url[:2000], safe=":/?#=%+,;@", errors="replace") if url and is_web else None


def as_text(blocks: Sequence[Block]) -> str:
    return "\n\n".join("\n".join(map(plain, _text_lines(block))) for block in blocks)


def as_markdown(blocks: Sequence[Block]) -> str:
    return "\n\n".join(map(_markdown, blocks))


def as_html(title: str, blocks: Sequence[Block]) -> str:
    from ci_gpu.report.formats.html import render_page

    return render_page("blocks.html", (), title=title, blocks=blocks, safe_url=safe_url)


def _text_lines(block: Block) -> Iterator[str]:
    if isinstance(block, str):
        yield block
        return
    yield block.title
    if isinstance(block, Listing):
        for name, url, sentences in block.items:
            yield f"  {shorten(name)}  {safe_url(url) or ''}".rstrip()
            yield from (f"    {each}" for each in sentences)
        return
    rows = [block.headers, *([shorten(name, _MOST_NAME_CHARACTERS), *rest] for name, *rest in block.rows)]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for (name, *metrics), url in zip(rows, [None, *(url for _, url in block.linked_rows())], strict=True):
        yield "  ".join(("", name.ljust(name_width), *map(str.rjust, metrics, widths), url or "")).rstrip()


def _markdown(block: Block) -> str:
    if isinstance(block, str):
        return sentence(block)
    if isinstance(block, Listing):
        body = "\n".join(
            f"- {_link(name, safe_url(url))}" + "".join(f"\n  - {sentence(each)}" for each in sentences)
            for name, url, sentences in block.items
        )
    else:
        rows = [[_link(name, url), *map(escape, cells)] for (name, *cells), url in block.linked_rows()]
        body = table(block.headers, rows)
    return f"#### {escape(block.title)}\n\n{body}"


def _link(name: str, url: str | None) -> str:
    return f"[{code(name)}]({url})" if url else code(name)
