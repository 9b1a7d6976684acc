"""The Chromium on PATH, driven by Playwright."""

import contextlib

from playwright.sync_api import sync_playwright

from ci_gpu.analysis.build_report import build_report
from ci_gpu.report.formats import html
from ci_gpu.settings.declarations import Settings
from tests.support.program import need_program
from tests.support.recordings import rendered

AXIS_PX = 62
# Notes each text that a chart draws, in its canvas's `data-texts`.
NOTE_TEXTS = """(() => {
    const fillText = CanvasRenderingContext2D.prototype.fillText;
    CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
        this.canvas.dataset.texts = `${this.canvas.dataset.texts ?? ""}${text}\\n`;
        fillText.call(this, text, ...rest);
    };
})()"""


@contextlib.contextmanager
def chromium():
    path = need_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


def write_page(recording, folder):
    page, segments = folder / "report.html", recording.write(folder / "recording")
    page.write_text(rendered(html, build_report(segments, Settings(), series=True)), "utf-8")
    return page


@contextlib.contextmanager
def watched_pages(browser):
    """Gives a function that opens an address. A script's error, a refusal or a request fails the test."""
    warnings, pages = [], []

    def open_page(address, **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", lambda error: warnings.append(error))
        page.on("console", lambda message: message.type == "error" and warnings.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or warnings.append(request.url))
        page.add_init_script(NOTE_TEXTS)
        page.goto(address)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert warnings == []


def at(canvas, share, y=None):
    """The place on a chart of this share of the time in view."""
    box = canvas.bounding_box()
    return {
        "x": round(AXIS_PX + share * (box["width"] - AXIS_PX)),
        "y": box["height"] - 40 if y is None else y,
    }


def rows(page):
    return page.locator("#tests tbody td:first-child a")
