"""From a symptom to its cause, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from ci_gpu.model.records import Gap
from ci_gpu.model.units import GIB, MIB, NS_PER_S, format_size
from ci_gpu.report.formats import html
from ci_gpu.report.types import ChangeReport, ChangesReport
from tests.report.formats.html.browser import at, chart, current_address, expect_drawn, hover, rows
from tests.report.formats.html.showcase import VICTIM, showcase
from tests.report.formats.html.test_data import allocator
from tests.support.recordings import Recording, holder, on, rendered, summarize


def eight_gpus():
    """A test on each, ten seconds apart, which peaks at 20.25 GiB. Six others overlap from 90 s on."""
    run = Recording(8)
    for second in range(100):
        used = {
            d: 20.25 if second == 10 * d + 6 else 2 * (10 * d < second < 10 * d + 9 or second > 89)
            for d in range(8)
        }
        for device, size_gib in used.items():
            run.holders(second, *[holder(100 + device, size_gib)] * bool(size_gib), device=device)
        run.samples([{d: 50 * bool(size) for d, size in used.items()}], used)
    for device in range(8):
        run.test(f"t.py::test_on_{device}", 10 * device + 0.5, 10 * device + 9.5, pid=100 + device)
    for device in range(6):
        run.test(f"t.py::test_beside_{device}", 90.5, 99, pid=100 + device)
    return run.phase(0, "early").phase(60, "late").fault(72, device=3).end()


def test_the_first_screen_has_the_verdict_and_it_leads_to_its_test_and_gpu(show):
    page = show(showcase, viewport={"width": 1280, "height": 720})
    for name in (VICTIM, "Show it on GPU 5"):
        expect(page.locator("#verdict").get_by_role("link", name=name, exact=True)).to_be_in_viewport(ratio=1)
    page.locator("#verdict").get_by_role("link", name=VICTIM).click()
    expect(chart(page, "GPU 5")).to_be_in_viewport(ratio=1)
    expect_drawn(chart(page, "GPU 5"), "peak 66.5 GiB, need 82.0 GiB")
    expect(page.locator("#tests tr.chosen")).to_contain_text(VICTIM)


def test_many_gpus_begin_as_one_view_and_open_on_demand(show):
    page = show(eight_gpus)
    overview = chart(page, "all GPUs")
    expect(page.locator("canvas:visible")).to_have_count(1)
    page.locator("#overview").get_by_role("link", name="GPU 6").click()
    expect(page.locator(".one:visible h3")).to_contain_text(["GPU 6"])
    overview.click(position=at(overview, 0.5, y=overview.bounding_box()["height"] - 30))
    expect(page.locator(".one:visible h3")).to_contain_text(["GPU 7"])


def test_a_test_is_found_by_its_gpu_and_leads_there_with_its_peak_marked(show):
    page = show(eight_gpus)
    page.get_by_label("by GPU").select_option("GPU 5")
    expect(rows(page)).to_have_text(["t.py::test_on_5", "t.py::test_beside_5"])
    expect(page.locator("#tests tbody td:nth-child(5)")).to_have_text(["GPU 5", "GPU 5"])
    rows(page).first.click()
    expect(page.locator("#range")).to_have_text("46.0s to 1m04s")
    expect(chart(page, "GPU 5")).to_be_in_viewport(ratio=1)
    expect_drawn(chart(page, "GPU 5"), "peak 20.2 GiB")
    expect_drawn(chart(page, "GPU 5"), "on_5")
    # One rounding: in the table, the card and the readout.
    expect(page.locator("#tests tbody td:nth-child(2)")).to_have_text(["20.2 GiB"])
    expect(page.locator("#device-5 dl")).to_contain_text("20.2 GiB")
    expect(hover(page, "GPU 5", 10.5 / 18)).to_contain_text("Memory20.2 GiB")


def test_a_test_opens_its_own_gpu_where_the_line_reaches_its_peak_and_only_that_row_is_red(show):
    """A fixture holds more on GPU 0. The test's peak is read between two ticks."""
    run = Recording(3).samples([0] * 10, {0: 60, 1: 0, 2: 5.5}).reads(4.4, {0: 60, 1: 0, 2: 55.5})
    counters = (allocator(0, fixture_gib=59), allocator(2, own_gib=50, fixture_gib=5))
    page = show(run.test("t.py::test_on_2", 2.5, 7.5, "failed", counters=counters).end())
    rows(page).click()
    expect(page.locator(".one:visible h3")).to_contain_text(["GPU 2"])
    expect_drawn(chart(page, "GPU 2"), "peak 55.5 GiB, need 55.0 GiB")
    expect(hover(page, "GPU 2", 0.44)).to_contain_text("Memory55.5 GiB")
    are_red = """(canvas) => [...canvas.parentNode.querySelectorAll("a")].map((link) => {
        const pixel = canvas.getContext("2d").getImageData(canvas.width / 2, link.offsetTop + 2, 1, 1);
        const [red, green] = pixel.data;
        return red > 2 * green;
    })"""
    assert chart(page, "all GPUs").evaluate(are_red) == [False, False, True]


def test_the_address_has_the_selection_zoom_order_and_filter_and_back_undoes_them(show, open_page):
    page = show(eight_gpus)
    page.get_by_role("button", name="Began").click()
    page.get_by_label("by name").press_sequentially("t_on")
    page.get_by_role("link", name="t.py::test_on_5").click()
    page.get_by_role("button", name="Zoom out").click()
    names, shown = rows(page).all_inner_texts(), page.locator("#range").inner_text()
    assert names == [f"t.py::test_on_{device}" for device in range(8)]
    colleague = open_page(current_address(page))
    expect(rows(colleague)).to_have_text(names)
    expect(colleague.locator("#range")).to_have_text(shown)
    expect(colleague.get_by_label("by name")).to_have_value("t_on")
    expect(colleague.locator("tr.chosen")).to_contain_text("test_on_5")
    expect(chart(colleague, "GPU 5")).to_be_in_viewport()
    for count, text in ((8, "46.0s to 1m04s"), (8, "0.0s to 1m40s"), (14, "0.0s to 1m40s")):
        page.go_back()
        expect(rows(page)).to_have_count(count)
        expect(page.locator("#range")).to_have_text(text)


def test_an_address_that_makes_no_sense_shows_the_whole_job(show):
    page = show(eight_gpus, "#gpu=length&test=999&view=9-x&sort=constructor&on=&at=-")
    expect(rows(page)).to_have_count(14)
    expect(page.locator("#range")).to_have_text("0.0s to 1m40s")


@pytest.mark.parametrize(
    ("place", "words", "device", "shown"),
    [
        ("#findings", "hardware_fault", "GPU 3", "57.0s to 1m27s"),
        ("#findings", "had a hardware fault", "GPU 3", "57.0s to 1m27s"),
        ("#faults", "XID 79", "GPU 3", "57.0s to 1m27s"),
        ("#phases", "late", "all GPUs", "20.0s to 1m40s"),
    ],
)
def test_a_finding_a_fault_and_a_phase_lead_to_their_device_and_time(show, place, words, device, shown):
    page = show(eight_gpus)
    canvas = chart(page, device)
    page.locator(place).get_by_text(words).first.click(position={"x": 60 if " " in words else 5, "y": 8})
    expect(page.locator("#range")).to_have_text(shown)
    expect(canvas).to_be_in_viewport(ratio=1)


def test_all_overlapping_tests_are_named_with_their_gpus_until_the_pointer_leaves(show):
    page = show(eight_gpus)
    rows(page).filter(has_text="test_beside_2").click()
    expect(page.locator("#readout")).to_be_hidden()
    for device in range(6):
        expect(hover(page, "GPU 2", 0.6)).to_contain_text(f"test_beside_{device} (GPU {device}, passed")
    chart(page, "GPU 2").click(position=at(chart(page, "GPU 2"), 0.6))
    page.mouse.move(2, 2)
    expect(page.locator("#readout")).to_be_hidden()


def test_a_long_run_zooms_to_its_samples_and_keeps_each_side_of_a_gap_apart(show):
    run = Recording().samples([10] * 5000, 1).gap(1).samples([90] + [20] * 5000, 70).test("t", 1, 2)
    page = show(run.end(), "#view=4995000-5005000")
    for share, words in (
        (0.45, "Utilization10%Memory1.0"),
        (0.55, "no sample for 1.0s"),
        (0.65, "90%"),
        (0.75, "20%"),
    ):
        expect(hover(page, "GPU 0", share)).to_contain_text(words)
    expect(page.locator("#test-count")).to_have_text("0 of 0 in view")
    page.get_by_role("link", name="Show the whole job").click()
    expect(rows(page)).to_have_text(["t"])


def test_what_was_not_read_is_unknown_with_its_reason(show):
    run = Recording().samples([50] * 20, 4).gap(30, "slow_driver").reads(30, 9, 35, 40)
    page = show(run.samples([None] * 50, None, None, status="lost").end())
    expect(hover(page, "GPU 0", 0.35)).to_contain_text("Unknownno sample for 30.0s (slow_driver)")
    expect(hover(page, "GPU 0", 0.75)).to_contain_text("Utilizationunknown: the device was lost")
    expect_drawn(chart(page, "GPU 0"), "unknown: the device was lost")


def test_a_slice_without_utilization_is_not_said_to_be_never_busy(show):
    page = show(Recording().samples([None] * 9, 2, status="mig_memory_only").end())
    expect(page.locator("#device-0 dl")).to_contain_text(re.compile(r"Busyunknown\s*Idleunknown"))


@pytest.mark.parametrize(
    ("recording", "words"),
    [
        (
            Recording(8).samples([5] * 9, 4, host=on("python", 1)).test("t.py::test_a", 3),
            "The sampler was killed",
        ),
        (
            Recording().gap(40, "starting").samples([5] * 9).test("t.py::test_a", 3, 45).end(),
            "for the first 40.0s",
        ),
        (
            Recording([])
            .add(Gap(Recording().ns(0), 60 * NS_PER_S, "timeout"))
            .test("t.py::test_a", 3)
            .end(60),
            "in all 1m00s",
        ),
    ],
)
def test_a_killed_job_and_a_hung_driver_are_told_at_the_top_with_their_test(show, recording, words):
    page = show(recording)
    expect(page.locator("#alerts")).to_contain_text(words)
    expect(page.locator("#alerts").get_by_role("link", name="t.py::test_a").first).to_be_in_viewport()


def test_keys_keep_the_moment_from_chart_to_chart(show):
    page, readout = show(showcase), "#readout"
    chart(page, "all GPUs")
    page.get_by_role("button", name="Reset").focus()
    for key in ("Tab", "ArrowLeft", "ArrowLeft", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator(readout)).to_contain_text("DeviceGPU 1")
    moment = re.search(r"\dm\d+s to \S+?s", page.locator(readout).inner_text())[0]
    for keys, words in ((("Enter", "ArrowDown"), "CPU"), (("Shift+Tab",), "DeviceGPU 1")):
        for key in keys:
            page.keyboard.press(key)
        expect(page.locator(readout)).to_contain_text(words)
        expect(page.locator(readout)).to_contain_text(moment)


def test_an_address_with_only_a_filter_opens_at_the_table(show, open_page):
    page = show(showcase)
    page.get_by_label("by GPU").select_option("GPU 2")
    expect(rows(open_page(current_address(page))).first).to_be_in_viewport()


def test_a_fault_and_a_failure_narrower_than_a_pixel_can_be_clicked_on_the_chart(show):
    run = Recording().samples([50] * 1000, 4).fault(750, "job").test("t.py::test_before", 490, 500)
    page = show(
        run.test("t.py::test_short", 500.2, 500.25, "failed").test("t.py::test_after", 500.3, 510).end()
    )
    canvas = chart(page, "GPU 0")
    canvas.click(position=at(canvas, 0.75))
    expect(page.locator("#range")).to_have_text("12m15s to 12m45s")
    page.get_by_role("button", name="Reset").click()
    canvas.click(position=at(canvas, 0.501, y=8))
    expect(page.locator("#device-0")).to_contain_text("Chosen: t.py::test_short (GPU 0, failed")
    for _ in range(3):
        page.get_by_role("button", name="Zoom in").click()
    expect(page.locator("#range")).to_have_text(re.compile(r"8m19\.9\ds to 8m20\.4\ds"))


def test_a_test_that_was_seen_on_no_gpu_is_not_in_a_gpus_own_lane(show):
    run = Recording(2).samples([50] * 20, {0: 4, 1: 0}).holders(0, holder(100, 4)).holders(0, device=1)
    page = show(run.test("own", 1, 8).test("elsewhere", 11, 19, pid=101).end())
    canvas = chart(page, "GPU 0")
    expect_drawn(canvas, "tests\nunplaced\n")
    expect(page.get_by_text("unplaced: tests seen on no GPU")).to_be_visible()
    canvas.click(position=at(canvas, 0.75, y=24))
    expect(page.locator("#chosen-test")).to_contain_text("elsewhere")


def test_a_size_at_the_edge_of_its_unit_reads_as_in_the_other_reports(show):
    sizes_bytes = [GIB - 1000, MIB // 4 + 100, 512]
    run = Recording().samples([50] * 30, [size / GIB for size in sizes_bytes for _ in range(10)])
    page = show(run.test("a", 1, 8).test("b", 11, 18).test("c", 21, 28).end())
    expect(rows(page)).to_have_count(3)
    expect(page.locator("#tests tbody td:nth-child(2)")).to_have_text(list(map(format_size, sizes_bytes)))


def test_many_changes_against_main_are_folded_and_each_leads_to_its_test(open_page, tmp_path):
    changes = tuple(
        ChangeReport("test", f"t.py::test_on_{d}", "memory_bytes", GIB, 20 * GIB) for d in range(8)
    )
    report = summarize(eight_gpus().records, series=True)._replace(
        baseline=ChangesReport(3, None, changes, 8)
    )
    (path := tmp_path / "report.html").write_text(rendered(html, report), "utf-8")
    page = open_page(path.as_uri())
    expect(page.locator("#changes a:visible")).to_have_count(5)
    page.get_by_text("The other changes").click()
    page.locator("#changes").get_by_role("link", name="test_on_7").click()
    expect(chart(page, "GPU 7")).to_be_in_viewport(ratio=1)
    expect(page.locator("#device-7")).to_contain_text("Chosen: t.py::test_on_7")
