"""Idle periods on the page, in Chromium."""

import re

from playwright.sync_api import expect

from ci_gpu.model.units import MIB
from tests.report.formats.html.browser import at, chart, expect_drawn, hover, rows
from tests.support.recordings import Recording, on

COMPILING = on("cicc", 15)
DOWNLOADING = on("pip", 0.2, network_received_bytes_per_s=20 * MIB)
BUSY = dict.fromkeys(range(4), 80)
PERIODS_Y, PARTS_Y = 9, 28  # the heights of the strips, on a page without phases
IS_PAINTED = "(canvas, {x, y}) => canvas.getContext('2d').getImageData(x, y, 1, 1).data[3] > 0"
PICTURE = "(canvas) => canvas.toDataURL()"


def idle_in_every_way():
    """1,000 s: three causes in a row, a shorter compile, 40 pauses, one idle GPU, and one lost GPU."""
    run = Recording(4).samples([0] * 60, host=DOWNLOADING).samples([0] * 80, host=COMPILING)
    run.samples([0] * 60, host={}).samples([80] * 50, 9, host={})
    run.samples([0] * 100, 9, host=COMPILING).samples([80] * 50, 9, host={})
    run.samples(([0] * 4 + [80] * 2) * 40, 9, host=COMPILING)
    run.samples([BUSY | {3: 0}] * 210, 9, host={}).fault(850, device=1)
    run.samples([{0: 0, 1: None, 2: 0, 3: 0}] * 150, 9, host={})
    for name, start_s, end_s in (("before", 210, 250), ("jit", 250, 350), ("after", 350, 390)):
        run.test(f"t.py::test_{name}", start_s, end_s)
    return run.end()


def test_a_period_is_drawn_whole_with_its_parts_and_every_pause_is_drawn(show):
    page = show(idle_in_every_way, "#view=0-400000")
    canvas = chart(page, "all GPUs")
    for text in ("all GPUs idle for 3m20s, the longest", "network (pip), 1m00s", "CPU (cicc), 1m20s"):
        expect_drawn(canvas, text)
    expect(hover(page, "the host", 0.25)).to_contain_text(
        re.compile(r"CPU15 cores.*Idleall GPUs idle for 3m20sCauseCPU \(cicc\), 1m20s")
    )
    page.get_by_role("button", name="Reset").click()
    expect(page.locator("#range")).to_have_text("0.0s to 16m40s")
    pauses = [at(canvas, (402 + 6 * number) / 1000, PERIODS_Y) for number in range(40)]
    are_painted = f"(canvas, places) => places.map((place) => ({IS_PAINTED})(canvas, place))"
    assert canvas.evaluate(are_painted, [*pauses, at(canvas, 0.37, PERIODS_Y)]) == [True] * 40 + [False]


def many_short_pauses():
    """6,000 s, with a pause of a second in every other second of the first half."""
    return Recording().samples([0, 80] * 1500 + [80] * 3000, 9).end()


def test_pauses_that_share_a_pixel_leave_no_hole_and_reset_draws_them_as_before(show):
    page = show(many_short_pauses)
    canvas = chart(page, "GPU 0")
    places = [at(canvas, number / 100, PERIODS_Y) for number in (*range(1, 50), 51, 75)]
    are_painted = f"(canvas, places) => places.map((place) => ({IS_PAINTED})(canvas, place))"
    assert canvas.evaluate(are_painted, places) == [True] * 49 + [False] * 2
    whole = canvas.evaluate(PICTURE)
    page.locator("[data-move=in]").click()
    expect(page.locator("#range")).to_have_text("25m00s to 1h15m00s")
    assert canvas.evaluate(PICTURE) != whole
    page.get_by_role("button", name="Reset").click()
    expect(page.locator("#range")).to_have_text("0.0s to 1h40m00s")
    assert canvas.evaluate(PICTURE) == whole


def test_one_idle_gpu_and_those_beside_a_lost_one_are_listed_and_lead_to_their_chart(show):
    page = show(idle_in_every_way)
    listed = page.locator("#idle tbody tr")
    expect(listed.filter(has_text="GPU 1 could not be read")).to_contain_text("waiting")
    listed.filter(has_text="other GPUs worked").get_by_role("link", name="3m30s").click()
    expect(chart(page, "GPU 3")).to_be_in_viewport(ratio=1)
    expect_drawn(chart(page, "GPU 3"), "GPU 3 idle for 3m30s; other GPUs worked")
    expect(hover(page, "GPU 3", 0.9)).to_contain_text("GPU 1 could not be readCausewaiting, 2m30s")


def test_a_click_on_a_period_or_a_part_shows_the_tests_of_just_that_time(show):
    page = show(idle_in_every_way)
    canvas = chart(page, "all GPUs")
    canvas.click(position=at(canvas, 0.3, PERIODS_Y))
    expect(page.locator("#range")).to_have_text("3m20s to 6m40s")
    expect(rows(page)).to_have_text(["t.py::test_jit"])
    expect(page.locator("#test-count")).to_have_text("1 of 1 between 4m10s and 5m50s")
    page.get_by_role("button", name="Reset").click()
    expect(rows(page)).to_have_count(3)
    canvas.click(position=at(canvas, 0.1, PARTS_Y))
    expect(page.locator("#test-count")).to_have_text("0 of 0 between 1m00s and 2m20s")
