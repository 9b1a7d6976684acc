"""A test's id can be copied from every sentence and table, in every format."""

import re
from html import unescape

import pytest
from markdown_it import MarkdownIt

from ci_gpu.analysis.build_report import build_report
from ci_gpu.model.phrasing import quoted, split_at_names
from ci_gpu.report.blocks import Bullets, Text
from ci_gpu.report.formats import html, json_report, markdown, terminal
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import Recording, holder, rendered

IDS = {
    "long": "t.py::test_prompt[" + " ".join(f"word{number}" for number in range(230)) + "]",
    "JSON": 't.py::test_schema[{"type": "object",  "title": "a b"}]',
    "an odd quote": """t.py::test_size[it's 5" wide]""",
    "markup": "t.py::test_größe[a|b <i>x</i> `c` *d* 模型]",
    "curly quotes": "t.py::test_say[“hello” you]",
}


def failed_report(test_id, folder):
    run = Recording().samples([50] * 5, 30).holders(0, holder(100, 30)).test(test_id, 0.5, 4.5, "failed")
    return build_report(run.end(exit_status=1).write(folder), Settings(), series=True)


def names_in(page):
    return [unescape(name) for name in re.findall("<code>(.*?)</code>", page)]


@pytest.mark.parametrize("kind", IDS)
def test_an_id_is_whole_in_the_verdict_and_in_the_table(tmp_path, kind):
    test_id = IDS[kind]
    report = failed_report(test_id, tmp_path)
    assert terminal.render(report, terminal.Style()).count(test_id) == 2
    assert (
        names_in(MarkdownIt("commonmark").enable("table").render(markdown.render(report))).count(test_id) == 2
    )
    page = rendered(html, report)
    assert names_in(page).count(test_id) == 2
    assert re.search('<a href="#test=0"><code>t.py::', page)


def test_an_id_is_whole_in_the_overview(program, tmp_path):
    path = tmp_path / "job.json"
    test_id = IDS["long"] + IDS["JSON"]
    path.write_text(rendered(json_report, failed_report(test_id, tmp_path / "job")))
    assert test_id in program.run("overview", path).stdout


def test_a_terminal_without_unicode_gets_straight_quotes(tmp_path):
    log = terminal.render(failed_report(IDS["JSON"], tmp_path), terminal.Style(unicode=False))
    assert f'"{IDS["JSON"]}"' in log


def test_no_quote_in_a_name_ends_it():
    names = [quoted(name) for name in ('a"b', "c”d“", 'e"”f“', '"', "")]
    assert split_at_names(" and ".join(names))[1::2] == names


@pytest.mark.parametrize(("count", "is_whole"), [(20, True), (700, False)])
def test_markdown_cuts_ids_only_to_stay_under_the_sites_limit(count, is_whole):
    page = markdown.as_markdown(iter([Bullets([Text(quoted(IDS["long"]))] * count)]))
    assert page.count("t.py::test_prompt") == count
    assert (IDS["long"] in page) == is_whole
    assert len(page.encode()) < 1 << 20
