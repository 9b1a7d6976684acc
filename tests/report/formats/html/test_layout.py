"""What hides, covers or breaks what, with names as long as real ones."""

import pytest
from playwright.sync_api import expect

from tests.report.formats.html.browser import at, rows, write_page
from tests.support.recordings import Recording, holder, on

PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
LAPTOP = {"viewport": {"width": 1280, "height": 720}}
NAME = "tests/kernels/attention/test_flash_attn.py::test_varlen_with_paged_kv[dtype{}-seq_lens77-128-False]"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """A build, and then a test on each of eight GPUs at once."""
    run = Recording(8).samples([0] * 20, host=on("cicc", 15)).samples([50] * 20, 30, host=on("python", 12.5))
    for device in range(8):
        for second in range(20, 40):
            run.holders(second, holder(100 + device, 30), device=device)
        run.test(NAME.format(device), 20.5, 39, "failed" if device == 5 else "passed", pid=100 + device)
    run.phase(0, "build").phase(20, "tests").end(exit_status=1)
    return write_page(run, tmp_path_factory.mktemp("layout")).as_uri()


def bottom(locator):
    box = locator.bounding_box()
    return box["y"] + box["height"]


def read_the_middle(page):
    canvas = page.locator(".one.chosen canvas")
    canvas.click(position=at(canvas, 0.5))
    for device in range(8):
        expect(page.locator("#readout")).to_contain_text(
            f"[dtype{device}-seq_lens77-128-False] (GPU {device}"
        )
    return canvas


def test_on_a_laptop_no_name_column_or_chart_is_hidden(open_page, address):
    page = open_page(address, **LAPTOP)
    # An underline would hide the underscores.
    name = page.locator("#verdict").get_by_role("link", name=NAME.format(5))
    expect(name).to_have_css("text-decoration-line", "none")
    rows(page).first.hover()
    expect(rows(page).first).to_have_css("text-decoration-line", "none")
    expect(page.locator("#tests th").last).to_be_in_viewport(ratio=1)
    rows(page).first.click()
    canvas = read_the_middle(page)
    assert page.locator("#readout").bounding_box()["y"] >= bottom(canvas) - 1


def test_on_a_phone_no_figure_title_or_line_of_the_readout_is_hidden(open_page, address):
    page = open_page(address, **PHONE)
    phase = page.locator("#idle").get_by_role("link", name="build")
    assert phase.evaluate("link => link.getClientRects().length") == 1
    assert page.locator("#idle .scrolls").evaluate("card => card.scrollWidth <= card.clientWidth")
    rows(page).first.evaluate("link => link.scrollIntoView({block: 'center'})")
    for words in ("30.0 GiB", "passed", "GPU 0"):
        expect(page.locator("#tests td").get_by_text(words).first).to_be_in_viewport(ratio=1)
    rows(page).first.tap()
    assert page.locator("#device-0 h3").bounding_box()["y"] >= bottom(page.locator("#timelines .toolbar"))
    read_the_middle(page)
    expect(page.locator("#readout")).to_be_in_viewport(ratio=1)
    expect(page.locator("#readout")).not_to_contain_text("test_flash_attn.py")
