"""The table of tests in Chromium: its figures from main, its search, and the reader's place in it."""

import pytest
from playwright.sync_api import expect

from ci_gpu.baseline.add import Candidate, add
from ci_gpu.baseline.storage.file import edit_baseline
from tests.report.formats.html.browser import chart, current_address, rows, write_page
from tests.support.recordings import JOB, Recording, holder, summarize

TEST_COUNT = 140
CHANGED_COUNT = 131


def suite(*, is_main):
    """All but the last few tests need more than on main, each a little more than the one before."""
    run = Recording(start_s=0 if is_main else 9000, job=JOB._replace(id=str(is_main)))
    for number in range(TEST_COUNT):
        size_gib = 20
        if not is_main and number < CHANGED_COUNT:
            size_gib += 1 + number / 10
        if not is_main and number == CHANGED_COUNT:
            size_gib -= 5
        name = "new" if number == TEST_COUNT - 1 and not is_main else number
        run.test(f"t.py::test_{name}", run.now_s + 0.5, run.now_s + 2.5)
        for used_gib in (0, size_gib, size_gib):
            run.holders(run.now_s, *([holder(100, used_gib)] if used_gib else []))
            run.samples([50], used_gib)
    return run.samples([50]).end()


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    with edit_baseline(str(folder / "main")) as baseline:
        add(baseline, [Candidate.of("main", summarize(suite(is_main=True).records))], pytest.fail)
    return write_page(suite(is_main=False), folder, baseline=str(folder / "main")).as_uri()


def first_row(page, columns=("Memory on\xa0main", "Memory change")):
    titles = page.locator("#tests th").all_text_contents()
    cells = page.locator("#tests tbody tr").first.locator("td").all_text_contents()
    by_title = dict(zip(titles, cells, strict=True))
    return tuple(by_title[title] for title in ("Test", *columns))


def test_every_test_has_mains_figure_and_its_change_and_sorts_by_them(open_page, address):
    page = open_page(address)
    page.get_by_role("link", name="Sort all tests by their change").click()
    expect(rows(page).first).to_be_in_viewport()
    assert first_row(page) == ("t.py::test_130", "20.0 GiB", "+14.0 GiB")
    page.get_by_role("button", name="Memory change").click()
    assert first_row(page) == ("t.py::test_131", "20.0 GiB", "\N{MINUS SIGN}5.0 GiB")
    # The list of changes ends at 100, so it lacks the smallest.
    for name, figures in (("test_0", ("20.0 GiB", "+1.0 GiB")), ("test_new", ("", ""))):
        page.get_by_label("by name").fill(name)
        expect(rows(page)).to_have_count(1)
        assert first_row(page) == (f"t.py::{name}", *figures)


def test_without_scripts_the_heaviest_tests_have_mains_figure_too(open_page, address):
    page = open_page(address, java_script_enabled=False)
    assert first_row(page) == ("t.py::test_130", "20.0 GiB", "+14.0 GiB")


def test_back_finds_the_place_after_show_more_and_a_search_covers_every_test(open_page, address):
    page = open_page(address)
    page.get_by_role("button", name="Show more").click()
    far_down = page.locator("#tests").get_by_role("link", name="t.py::test_40", exact=True)
    far_down.scroll_into_view_if_needed()
    place = far_down.bounding_box()
    far_down.click()
    expect(chart(page, "GPU 0")).to_be_in_viewport(ratio=1)
    expect(rows(page)).to_have_count(3)
    page.go_back()
    expect(rows(page)).to_have_count(TEST_COUNT)
    assert far_down.bounding_box() == place
    far_down.click()
    page.get_by_label("by name").fill("test_99")
    expect(rows(page)).to_have_text(["t.py::test_99"])
    expect(page.locator("#test-count")).to_have_text("1 of 1 that match")


def test_an_address_opens_where_its_sender_last_worked(open_page, address):
    phone_sized = {"viewport": {"width": 390, "height": 600}}  # too small for the chart and the table at once
    page = open_page(address, **phone_sized)
    page.get_by_label("by name").fill("test_1")
    rows(page).first.click()
    page.get_by_role("button", name="Reset").click()
    from_chart = current_address(page)
    page.get_by_role("button", name="Began").click()
    from_table = current_address(page)
    page.goto("about:blank")
    page.goto(from_chart)
    expect(chart(page, "GPU 0")).to_be_in_viewport(ratio=1)
    page.goto("about:blank")
    page.goto(from_table)
    expect(rows(page).first).to_be_in_viewport(ratio=1)


def timed_suite(number, *times_s):
    run = Recording(start_s=9000 * number, job=JOB._replace(id=str(number))).holders(0, holder(100, 9))
    for name, time_s in zip(("same", "slower", "faster"), times_s, strict=True):
        run.test(name, run.now_s + 0.5, run.now_s + 0.5 + time_s).samples([50] * (time_s + 1), 9)
    return run.end()


def test_every_test_has_mains_time_and_its_change_and_sorts_by_them(open_page, tmp_path):
    mains = [Candidate.of("main", summarize(timed_suite(number, 5, 10, 40).records)) for number in range(3)]
    with edit_baseline(str(tmp_path / "main")) as baseline:
        add(baseline, mains, pytest.fail)
    address = write_page(timed_suite(3, 5, 50, 20), tmp_path, baseline=str(tmp_path / "main")).as_uri()
    columns = ("Time on\xa0main", "Time change")
    page = open_page(address)
    page.get_by_role("button", name="Time change").click()
    assert first_row(page, columns) == ("slower", "10.0s", "+40.0s")
    expect(page.locator("#tests td.growth")).to_have_text(["+40.0s"])
    page.get_by_role("button", name="Time change").click()
    assert first_row(page, columns) == ("faster", "40.0s", "\N{MINUS SIGN}20.0s")
    page.get_by_role("button", name="Time on").click()
    expect(rows(page)).to_have_text(["faster", "slower", "same"])
    assert first_row(open_page(address, java_script_enabled=False), columns) == ("same", "5.0s", "none")


ODD_ID = 't.py::test_alone[{"a":  1}]'


def with_ranks():
    """One test without a rank on all of 3 GPUs, and then one that fails on 2 ranks."""
    run = Recording(3).samples([50] * 9, 9).test(ODD_ID, 0.5, 3.5)
    for device in range(3):
        run.holders(0, holder(100, 9), device=device).holders(4, holder(200 + device, 9), device=device)
    for rank in range(2):
        run.mark(4.5, "test_start", "ranked", process=f"{200 + rank}:1", rank=rank)
        run.mark(8.5, "test_end", "ranked", process=f"{200 + rank}:1", rank=rank, outcome="failed")
    return run.end(exit_status=1)


@pytest.mark.parametrize(("has_scripts", "count"), [(True, "3 of 3 rows (2 tests)"), (False, "2 of 2 tests")])
def test_a_tests_ranks_count_once_and_no_rank_is_not_unknown(show, has_scripts, count):
    page = show(with_ranks, java_script_enabled=has_scripts)
    expect(page.locator("#test-count")).to_have_text(count)
    expect(page.locator("#tests tbody td:nth-child(2)")).to_have_text(["", "0", "1"])
    assert first_row(page, ("Rank", "GPU")) == (ODD_ID, "", "all 3")
    assert page.locator("#tests td").first.inner_text() == ODD_ID  # as it would be copied


def test_the_menu_counts_a_tests_ranks_once_and_the_chosen_row_names_its_rank(show):
    page = show(with_ranks)
    page.get_by_label("by outcome").select_option("failed (1)")
    rows(page).last.click()
    expect(page.locator("#chosen-test")).to_contain_text("ranked (rank 1, GPU 1, failed")
