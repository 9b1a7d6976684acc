"""Links come from what a finding or a verdict is about, and never from the words of its message."""

import re

import pytest

from ci_gpu.model.phrasing import quoted
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.formats import html
from ci_gpu.report.types import Finding, Stretch, Verdict
from tests.support.recordings import Recording, rendered, summarize

LONG = "t.py::test_long[" + "a" * 100 + "{}" + "b" * 200 + "]"  # the two differ only in the middle
IDS = ["build", 't.py::test_quotes["x"]', LONG.format(1), LONG.format(2)]


def hrefs(section, **fields):
    run = Recording(3).samples([50] * 10, 4).phase(0, "build")
    for number, name in enumerate(IDS):
        run.test(name, number, number + 0.5)
    page = rendered(html, summarize(run.end().records)._replace(**fields))
    [body] = re.findall(rf'<section id="{section}".*?</section>', page, re.DOTALL)
    return [href.replace("&amp;", "&") for href in re.findall(r'href="([^"]*)"', body)]


@pytest.mark.parametrize(
    ("message", "uuids", "tests", "expected"),
    [
        ('GPU 2 idled in phase "build".', ("GPU-1",), (), ["#gpu=1"]),
        (f"{quoted(IDS[1])} leaked.", ("GPU-1",), (IDS[1],), ["#gpu=1", "#gpu=1&test=1"]),
        ('"build" leaked.', ("GPU-0", "GPU-1", "GPU-2"), ("build",), ["#all", "#test=0"]),
    ],
    ids=["a phase named like a test", "quotes in an id", "a test opens its own GPU"],
)
def test_a_finding_links_to_its_data(message, uuids, tests, expected):
    assert (
        hrefs("findings", findings=(Finding("near_oom", message, "warning", uuids, tests=tests),)) == expected
    )


def test_a_verdict_links_to_its_test_device_and_time_though_its_message_names_none():
    when = Stretch(3 * NS_PER_S, 3 * NS_PER_S)
    verdict = Verdict("crash", False, "It crashed.", (IDS[3],), ("GPU-2",), when=when)
    assert hrefs("verdict", verdict=verdict) == ["#gpu=2&at=3000-3000&test=3"]
