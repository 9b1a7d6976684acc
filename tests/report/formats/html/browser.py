"""The Chromium on PATH, driven by Playwright."""

import contextlib
import re
import shutil
from collections import defaultdict

from playwright.sync_api import expect, sync_playwright

from ci_gpu.analysis.build_report import build_report
from ci_gpu.report.formats import html
from ci_gpu.settings.declarations import Settings
from tests.support.program import need_program
from tests.support.recordings import rendered

AXIS_PX = 62
# Chromium takes only the last list of disabled features, so this one replaces Playwright's.
DISABLED_FEATURES = (
    # As Playwright has them: they delay input, or use the network.
    "AimEnabled",
    "AvoidUnnecessaryBeforeUnloadCheckSync",
    "DestroyProfileOnBrowserClose",
    "LensOverlay",
    "MediaRouter",
    "NetworkTimeServiceQuerying",
    "OptimizationHints",
    "PaintHolding",
    "PreconnectToSearch",
    # The browser's own toolbar, which takes a second of CPU for each window.
    "InitialWebUI",
    "PreloadTopChromeWebUI",
    "WebUIOmniboxAimPopup",
    "WebUIOmniboxPopup",
    "WebUIReloadButton",
    # Each page that a window opens would get a new frame, or have a new process wait for it.
    "RenderDocument",
    "SpareRendererForSitePerProcess",
)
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
    # The shell is Chromium without its toolbars and profiles, and takes a quarter less CPU time.
    path = shutil.which("chromium-headless-shell") or need_program("chromium")
    flags = ["--disable-gpu", "--disable-quic", f"--disable-features={','.join(DISABLED_FEATURES)}"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


def write_page(recording, folder, **settings):
    page, segments = folder / "report.html", recording.write(folder / "recording")
    page.write_text(rendered(html, build_report(segments, Settings(**settings), series=True)), "utf-8")
    return page


class Windows:
    """Opens addresses in the browser's windows. A window is slow to make, so the next test gets it again."""

    def __init__(self, browser):
        self.errors = []  # scripts' errors, refusals by the page's policy, and requests
        self._browser = browser
        self._free = defaultdict(list)  # pages, by the options that a window cannot change
        self._in_use = []

    def open(self, address, viewport=None, color_scheme="light", **fixed_options):
        kind = frozenset(fixed_options.items())
        page = self._free[kind].pop() if self._free[kind] else self._new_page(fixed_options)
        self._in_use.append((kind, page))
        page.set_viewport_size(viewport or {"width": 1280, "height": 720})
        page.emulate_media(color_scheme=color_scheme)
        page.goto(address)
        return page

    def release_all(self):
        """Leaves each window blank, with no key down and the pointer over nothing."""
        for kind, page in self._in_use:
            page.goto("about:blank")
            page.keyboard.up("Control")
            page.mouse.move(0, 0)
            self._free[kind].append(page)
        self._in_use.clear()

    def _new_page(self, options):
        errors = self.errors
        page = self._browser.new_page(**options)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or errors.append(request.url))
        page.add_init_script(NOTE_TEXTS)
        return page


def at(canvas, share, y=None):
    """The place on a chart of this share of the time in view."""
    box = canvas.bounding_box()
    return {
        "x": round(AXIS_PX + share * (box["width"] - AXIS_PX)),
        "y": box["height"] - 40 if y is None else y,
    }


def chart(page, label):
    page.wait_for_function("document.querySelector('#range').value")
    return page.get_by_label(f"Timeline of {label}", exact=True)


def expect_drawn(canvas, text):
    expect(canvas).to_have_attribute("data-texts", re.compile(re.escape(text)))


def hover(page, label, share):
    canvas = chart(page, label)
    canvas.hover(position=at(canvas, share))
    return page.locator("#readout")


def current_address(page):
    """The page's own address. Playwright's `page.url` follows it only after a while."""
    return page.evaluate("location.href")


def rows(page):
    return page.locator("#tests tbody td:first-child a")
