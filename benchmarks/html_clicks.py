"""Times clicks on an HTML report in Chromium. Exits 1 if one takes over 200 ms.

    python -m benchmarks.html_clicks PAGE

A click's time runs until the next frame has been painted, and is the median of five.
`benchmarks.long_report --keep DIR` makes a recording of 24 hours and 50,000 tests to report.
"""

import argparse
import sys
from pathlib import Path
from statistics import median

from tests.report.formats.html.browser import chromium

BUDGET_MS = 200
CLICKS = {
    "a test": "#tests tbody td:first-child a",
    "zoom out": "[data-move=out]",
    "reset": "[data-move=reset]",
    "sort by name": "#tests th:first-child button",
    "sort by a figure": "#tests th:last-child button",
}
TIMED_CLICK = """target => new Promise((done) => {
  const began = performance.now();
  target.click();
  requestAnimationFrame(() => setTimeout(() => done(performance.now() - began)));
})"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("page", type=Path)
    times_ms: dict[str, list[float]] = {name: [] for name in CLICKS}
    with chromium() as browser:
        page = browser.new_page()
        page.goto(parser.parse_args().page.resolve().as_uri())
        page.wait_for_function("document.querySelector('#range').value")
        for _ in range(5):
            for name, selector in CLICKS.items():
                times_ms[name].append(page.locator(selector).first.evaluate(TIMED_CLICK))
    for name, each in times_ms.items():
        print(f"{name:<17}{median(each):5.0f} ms, at most {max(each):.0f}")
    return int(any(median(each) > BUDGET_MS for each in times_ms.values()))


if __name__ == "__main__":
    sys.exit(main())
