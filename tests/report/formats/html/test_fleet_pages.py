"""The pages across jobs can be read on a phone and on a laptop."""

import pytest

from ci_gpu.report.blocks import Item, Listing, Name, Section, Table
from ci_gpu.report.formats.html import as_html

JOB = Name("ci.yml/kernels (h100, cuda-12.8, python-3.12)", "https://ci.example/1")
SENTENCE = '"tests/kernels/test_flash_attn.py::test_varlen[128-False]" needs 30% more memory than on main.'


@pytest.mark.parametrize("width", [390, 1280])
def test_names_and_sentences_have_the_whole_width(open_page, tmp_path, width):
    table = Table(["Job", *["A figure"] * 9], [[JOB, *["296.8 GiB"] * 9]])
    blocks = [Section("Changes", [Listing([Item(JOB, [SENTENCE] * 6)])]), Section("Jobs", [table])]
    (path := tmp_path / "overview.html").write_text(as_html("A build", blocks), "utf-8")
    page = open_page(path.as_uri(), viewport={"width": width, "height": 700})
    widths = page.locator("li > p").evaluate_all("all => all.map(each => each.clientWidth)")
    assert len(widths) == 6
    assert min(widths) > 0.75 * width
    assert page.locator("td").first.bounding_box()["width"] >= 180
    assert page.evaluate("document.documentElement.scrollWidth") == width
