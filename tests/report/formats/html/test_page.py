"""The page in Chromium: reading it, zooming, and its table."""

import pytest
from playwright.sync_api import expect

from ci_gpu.model.job import Job
from ci_gpu.model.records import Note
from tests.report.formats.html import browser as helpers
from tests.report.formats.html.browser import AXIS_PX, rows
from tests.report.formats.html.showcase import VICTIM, showcase
from tests.support.recordings import Recording, gpu
from tests.support.waiting import wait_for

HOSTILE = "</script><img src=x onerror=alert(1)><!--{{ 7*7 }}&amp;'"
COLOURS_IN_COLUMN = """(canvas, x) => {
    const pixels = canvas.getContext("2d").getImageData(x, 44, 1, canvas.height - 64).data;
    const alphas = pixels.filter((_, i) => i % 4 == 3);
    const painted = [...alphas.keys()].filter((y) => alphas[y] > 20);
    return {
        coloured: painted.filter((y) => Math.abs(pixels[4 * y] - pixels[4 * y + 2]) > 60).length,
        stripes: painted.filter((y) => alphas[y - 1] <= 20).length,
    };
}"""


def hundred_seconds():
    """Idle, a gap, busy, and memory alone."""
    run = Recording().samples([0] * 20).gap(20).samples([80] * 40, memory_gib=8).samples([None] * 20, 2)
    return run.phase(40, "train").test("t.py::test_a", 45, 55).fault(70).end()


def at(page, share):
    page.wait_for_function("document.querySelector('#range').value")
    return helpers.at(page.locator("canvas").first, share)


def test_hovering_tells_what_is_known_and_what_is_not(show):
    page = show(hundred_seconds)
    for share, texts in {
        0.105: ["Utilization0%", "Memory0 MiB"],
        0.3: ["no sample for 20.0s (timeout)"],
        0.505: [
            "50.0s to 51.0s",
            "Utilization80%",
            "Phasetrain",
            "t.py::test_a (GPU 0, passed, need 8.0 GiB)",
        ],
        0.7: ["XID 79"],
        0.9: ["Utilizationunknown", "Memory2.0 GiB"],
    }.items():
        page.locator("canvas").hover(position=at(page, share))
        for text in texts:
            expect(page.locator("#readout")).to_contain_text(text)
    page.locator("h1").hover()
    expect(page.locator("#readout")).to_be_hidden()


def test_a_gap_is_hatched_and_no_line_crosses_it(show):
    page = show(hundred_seconds)
    idle, gap = (page.locator("canvas").evaluate(COLOURS_IN_COLUMN, at(page, s)["x"]) for s in (0.1, 0.21))
    assert (idle["coloured"] > 0, idle["stripes"] < 10) == (True, True)
    assert (gap["coloured"], gap["stripes"] > 15) == (0, True)


def test_zoom_by_drag_buttons_and_wheel(show):
    page = show(hundred_seconds, viewport={"width": 1000 + AXIS_PX + 58, "height": 900})
    canvas, shown = page.locator("canvas"), page.locator("#range")
    canvas.drag_to(canvas, source_position=at(page, 0.4), target_position=at(page, 0.2))
    expect(shown).to_have_text("20.0s to 40.0s")
    for button, text in {
        "Later": "25.0s to 45.0s",
        "Zoom in": "30.0s to 40.0s",
        "Reset": "0.0s to 1m40s",
    }.items():
        page.get_by_role("button", name=button).click()
        expect(shown).to_have_text(text)
    canvas.hover(position=at(page, 0))
    page.keyboard.down("Control")
    page.mouse.wheel(0, -50)
    expect(shown).to_have_text("0.0s to 1m01s")


def test_keys_read_zoom_and_pan(show):
    page = show(hundred_seconds)
    page.locator("#device-0 a").last.focus()
    for key, place, text in [
        ("Tab", "#readout", "50.0s to 51.0s"),
        ("ArrowRight", "#readout", "51.0s to 52.0s"),
        ("ArrowLeft", "#readout", "50.0s to 51.0s"),
        ("+", "#range", "25.0s to 1m15s"),
        ("Shift+ArrowLeft", "#range", "12.5s to 1m02s"),
        ("0", "#range", "0.0s to 1m40s"),
    ]:
        page.keyboard.press(key)
        expect(page.locator(place)).to_contain_text(text)


def test_tests_sort_with_unknown_last_and_filter_and_lead_to_the_timeline(show):
    run = Recording().samples([50] * 30, memory_gib=[2] * 10 + [10] * 10 + [0] * 10)
    run.test("small", 1, 8).test("Large one", 11, 18, "failed").test("unread", 19.2, 19.3).test(
        "zero", 22, 28
    )
    page = show(run.end())
    expect(rows(page)).to_have_text(["Large one", "small", "zero", "unread"])
    page.get_by_role("button", name="Need").press("Enter")
    expect(rows(page)).to_have_text(["zero", "small", "Large one", "unread"])
    expect(page.locator("[aria-sort=ascending]")).to_have_text("Need")
    expect(page.locator("#tests tbody td:nth-child(2)")).to_have_text(
        ["0 MiB", "2.0 GiB", "10.0 GiB", "unknown"]
    )
    page.get_by_role("button", name="Began").click()
    page.get_by_label("by outcome").select_option("passed")
    expect(rows(page)).to_have_text(["small", "unread", "zero"])
    page.get_by_label("by outcome").select_option("")
    page.get_by_label("by name").fill(" ONE large")
    expect(page.locator("#test-count")).to_have_text("1 of 1 that match")
    rows(page).click()
    expect(page.locator("#range")).to_have_text("7.5s to 21.5s")


def test_a_test_beyond_the_first_page_can_be_reached(show):
    run = Recording().samples([50] * 100)
    for number in range(100):
        run.test(f"test_{number}", number, number + 0.5)
    page = show(run.end())
    expect(rows(page)).to_have_count(25)
    page.get_by_label("by name").fill("_99")
    expect(rows(page)).to_have_text(["test_99"])
    page.get_by_label("by name").clear()
    page.get_by_role("button", name="Show more").click()
    expect(rows(page)).to_have_count(100)


@pytest.mark.parametrize(("system", "button"), [("light", "Dark"), ("dark", "Light")])
def test_the_theme_follows_the_system_and_then_the_button(show, system, button):
    backgrounds = {"light": "rgb(245, 246, 248)", "dark": "rgb(15, 18, 24)"}
    page = show(Recording().samples([50] * 5).end(), color_scheme=system)
    expect(page.locator("body")).to_have_css("background-color", backgrounds[system])
    drawn = page.locator("canvas").evaluate("canvas => canvas.toDataURL()")
    page.get_by_role("button", name=button).click()
    expect(page.locator("body")).to_have_css("background-color", backgrounds[button.lower()])
    wait_for(lambda: page.locator("canvas").evaluate("canvas => canvas.toDataURL()") != drawn, "new colours")


def test_hostile_names_stay_text(show):
    job = Job(HOSTILE, name=HOSTILE, url="javascript:alert(1)")
    run = Recording([gpu(uuid=HOSTILE, name=HOSTILE)], job=job).samples([50] * 10, memory_gib=79)
    run.phase(0, HOSTILE).test(HOSTILE, 0, 9, HOSTILE).fault(5, message=HOSTILE).add(Note(run.ns(1), HOSTILE))
    page = show(run.end())
    expect(rows(page)).to_have_text([HOSTILE])
    page.locator("canvas").hover(position=at(page, 0.5))
    for place in ("h1", "#findings", "h3", "#readout", "#phases", "#details"):
        expect(page.locator(place)).to_contain_text(HOSTILE)
    assert page.locator("img, a:not([href^='#'])").count() == 0


def test_a_phone_needs_no_sideways_scrolling_and_reads_by_tap(show):
    page = show(showcase, viewport={"width": 360, "height": 700}, is_mobile=True, has_touch=True)
    expect(page.locator(".simulated")).to_contain_text("SIMULATED")
    page.get_by_role("link", name="Show it on GPU 5").tap()
    canvas = page.get_by_label("Timeline of GPU 5")
    canvas.tap(position=helpers.at(canvas, 0.5))
    expect(page.locator("#readout")).to_contain_text("long_context[128k] (GPU 5, failed")
    expect(page.locator("#readout")).to_be_in_viewport(ratio=1)
    page.locator("#device-5 h3").tap()
    expect(page.locator("#readout")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_without_scripts_the_findings_and_heaviest_tests_are_there(show):
    page = show(showcase, java_script_enabled=False)
    titles = ["Verdict: out_of_memory", "Timelines", "Tests", "The longest idle periods", "Phases"]
    assert page.locator("h2").all_inner_texts() == titles
    assert page.locator(".one:visible").count() == 8
    heaviest = page.locator("#tests tbody tr").first.locator("td").all_inner_texts()
    assert heaviest[:5] == [VICTIM, "82.0 GiB", "sampled", "failed", "GPU 5"]


@pytest.mark.parametrize(
    ("recording", "text"),
    [
        (Recording([]).end(1), "No GPU was sampled"),
        (Recording().gap(3).end(), "nothing could be read"),
        (Recording().samples([5]).test("t", 0), "The sampler was killed"),
    ],
    ids=["no device", "no sample", "killed at once"],
)
def test_a_recording_with_little_in_it(show, recording, text):
    page = show(recording)
    expect(page.locator("main")).to_contain_text(text)
    assert page.locator(".simulated").count() == 0
