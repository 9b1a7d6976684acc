"""Every format draws every type of block, and a new section needs no more than its line in the list."""

from typing import get_args

import pytest
from markdown_it import MarkdownIt

from ci_gpu.report import blocks
from ci_gpu.report.blocks import (
    Bullets,
    Item,
    Lines,
    Listing,
    Name,
    Notice,
    Notices,
    Section,
    Subject,
    Table,
    Text,
)
from ci_gpu.report.formats import html, markdown, terminal
from ci_gpu.report.formats.text_layout import table_lines, wrapped
from ci_gpu.report.sections.all_sections import SECTIONS
from tests.support.recordings import Recording, rendered, summarize

MARKUP = "<i>x</i>"
SENTENCE = Text(f'It names "{MARKUP}".', Subject())
EXAMPLES = [
    SENTENCE,
    Bullets([SENTENCE]),
    Lines(["```", MARKUP]),
    Table(["Name", "Figure"], [[Name(MARKUP), "1"]]),
    Listing([Item(Name(MARKUP), ["A sentence."])]),
    Notices([Notice("advice", "code", SENTENCE)]),
    Section("Inner", [SENTENCE]),
]


@pytest.fixture(scope="module")
def report():
    return summarize(Recording().samples([50] * 3).end().records, series=True)


def test_the_examples_have_every_type_but_the_charts():
    assert {*map(type, EXAMPLES), blocks.Timelines} == set(get_args(blocks.Block))


@pytest.mark.parametrize("block", EXAMPLES, ids=lambda block: type(block).__name__)
def test_a_listed_section_is_in_every_format_and_its_names_stay_text(monkeypatch, report, block):
    monkeypatch.setitem(SECTIONS, "new", lambda *_: Section("A new section", [block]))
    assert MARKUP in terminal.render(report, terminal.Style()).partition("A new section")[2]
    for page in (
        MarkdownIt("commonmark").enable("table").render(markdown.render(report)),
        rendered(html, report),
    ):
        assert "&lt;i&gt;x&lt;/i&gt;" in page.partition("A new section")[2]
        assert MARKUP not in page


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("one two three four", ["one two", "three four"]),
        ('in "a b c d e f g", then', ["in", '"a b c d e f g",', "then"]),
        ("fault on GPU 5", ["fault on", "GPU 5"]),
        ("needs 16.0 GiB", ["needs", "16.0 GiB"]),
        ("漢字漢字 ab", ["漢字漢字", "ab"]),
        ("harmless ::error::x", ["harmless", ": :error::x"]),
        ('an odd " quote here', ['an odd "', "quote here"]),
    ],
)
def test_where_a_paragraph_breaks(text, lines):
    assert wrapped(text, 10) == lines


def test_long_names_come_last_so_that_the_figures_stay_in_view():
    table = Table(["Test", "Need"], [[Name("a" * 50), "1 GiB"], [Name("漢"), "10 GiB"]])
    assert table_lines(table, 80)[2] == "漢" + " " * 50 + "10 GiB"
    assert table_lines(table, 50) == ["  Need  Test", " 1 GiB  " + "a" * 50, "10 GiB  漢"]
