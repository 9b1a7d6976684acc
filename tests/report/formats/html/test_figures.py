"""Each figure that `TestReport` declares reaches the JSON, the test's span and the page."""

import json

import pytest
from playwright.sync_api import expect

from ci_gpu.export.encode import total_attributes
from ci_gpu.export.encode.spans import wire_attributes
from ci_gpu.model.units import MIB
from ci_gpu.report.formats import html, json_report
from ci_gpu.report.formats.json_writer import json_fields
from ci_gpu.report.types import TEST_FIGURES
from ci_gpu.report.unknown_owners import strip_test
from tests.report.formats.html.browser import rows
from tests.support.recordings import Recording, on, rendered, summarize

# Each figure gets a number of its own, so that one cannot pass for another.
NUMBERS = {name: 11 + place for place, name in enumerate(TEST_FIGURES)}


def value_of(name):
    return NUMBERS[name] * MIB if TEST_FIGURES[name].unit in ("B", "B/s") else NUMBERS[name]


def text_of(name):
    unit = TEST_FIGURES[name].unit
    return f"{NUMBERS[name]}" + {"B": " MiB", "B/s": " MiB/s", "%": "%"}.get(unit, f" {unit}")


@pytest.fixture(scope="module")
def report():
    run = Recording().samples([50] * 10, 2, host=on("python", 1)).test("t.py::test_a", 1, 8).end()
    report = summarize(run.records, series=True)
    return report._replace(tests=[report.tests[0]._replace(**{name: value_of(name) for name in NUMBERS})])


def write(report, folder):
    path = folder / "report.html"
    path.write_text(rendered(html, report), "utf-8")
    return path.as_uri()


def cells_by_title(page):
    titles = page.locator("#tests th").all_text_contents()
    return dict(zip(titles, page.locator("#tests td").all_text_contents(), strict=True))


def test_each_figure_that_is_not_internal_is_in_the_json(report):
    (test,) = json.loads(rendered(json_report, report))["tests"]
    names = [field.name for field in json_fields(type(report.tests[0])) if field.name in NUMBERS]
    assert "memory_need_bytes" in names
    assert {name: test[name] for name in names} == {name: value_of(name) for name in names}


def test_each_figure_with_an_attribute_is_on_the_span(report):
    sent = wire_attributes(total_attributes.test_attributes(report.tests[0], None))
    for name, figure in TEST_FIGURES.items():
        if figure.attribute:
            assert sent[figure.attribute] == value_of(name) * (1000 if figure.unit == "cores" else 1), name


def test_a_figure_of_all_devices_is_unknown_if_one_may_be_a_neighbours(report):
    stripped = strip_test(report.tests[0], {"another GPU"})
    unknown = {name for name in NUMBERS if getattr(stripped, name) is None}
    assert "utilization_mean" in unknown
    assert unknown == {name for name, figure in TEST_FIGURES.items() if figure.scope == "devices"}


@pytest.mark.parametrize("has_scripts", [True, False])
def test_each_figure_with_a_column_or_a_readout_is_on_the_page(report, open_page, tmp_path, has_scripts):
    options = {} if has_scripts else {"java_script_enabled": False}
    page = open_page(write(report, tmp_path) + "#test=0", **options)
    expect(rows(page)).to_have_count(int(has_scripts))
    cells = cells_by_title(page)
    for name, figure in TEST_FIGURES.items():
        if figure.column:
            assert cells[figure.column] == text_of(name)
        if figure.readout and has_scripts:
            expect(page.locator("#chosen-test")).to_contain_text(f"{figure.readout} {text_of(name)}")


def test_a_tiny_use_of_the_cpu_is_not_shown_as_none(report, open_page, tmp_path):
    report = report._replace(tests=[report.tests[0]._replace(cpu_cores_mean=0.0004)])
    page = open_page(write(report, tmp_path))
    expect(rows(page)).to_have_count(1)
    assert cells_by_title(page)["CPU"] == "<0.01 cores"
