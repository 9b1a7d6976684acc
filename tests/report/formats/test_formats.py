import csv
import io
import json
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from ci_gpu.analysis.build_report import build_report
from ci_gpu.model.job import Delivery, Job
from ci_gpu.model.records import Note
from ci_gpu.model.units import GIB
from ci_gpu.report.formats import json_report, markdown, terminal
from ci_gpu.report.formats.csv_report import write_csv
from ci_gpu.report.formats.markdown_text import code
from ci_gpu.report.formats.sparkline import Sparklines
from ci_gpu.report.sections.delivery import export_state
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import Recording, gpu, holder, rendered

HOSTILE = [
    "<script>alert(1)</script><img src=x onerror=alert(1)>",
    "a | b \\| `c` ``` **d** _e_ ~~f~~ $g$ [h](https://evil.example) ![i](j) &amp;",
    "@octocat #1 :smile: www.evil.example https://evil.example",
    "x\n::error::boom\r\n##[error]boom \x1b[31m\u202e\n```\n</details>\n# title",
    " ::error::" + "word ::error::boom " * 30,
    '=HYPERLINK("https://evil.example", "x")',
    "漢字" * 60,
]
GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def everywhere(name):
    """Two hosts, with the name in every place that a job or a driver can put one."""
    stranger = holder(7, 6, owner="foreign", name=name, user=name)
    for host in (name, "other"):
        run = Recording([gpu(name=name, uuid=name)], job=Job(host, name=name), start_s=host == "other")
        run.samples([50] * 3, [6, 79, 79], throttle_reasons=(name,)).gap(1).began(0.1).holders(0, stranger)
        run.phase(0, name).test(name, 0.5, 1.5, outcome=name).test(name, 1.6).fault(1, message=name)
        yield run.add(Note(run.ns(1), name)).end()


@pytest.fixture
def load(tmp_path):
    def load(*runs):
        return build_report([run.write(tmp_path) for run in runs][-1], Settings())

    return load


def text(report, is_whole=False, **style):
    return terminal.render(report, terminal.Style(**style), is_whole=is_whole)


def rows(segments):
    write_csv(segments, stream := io.StringIO())
    return list(csv.DictReader(io.StringIO(stream.getvalue())))


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.words, self.outside_code = [], "", ""
        self._in_code = False
        self.feed(GITHUB.render(source))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self._in_code = tag == "code"

    def handle_endtag(self, tag):
        self._in_code = False

    def handle_data(self, data):
        self.words += data
        self.outside_code += "" if self._in_code else data


def test_the_text_summary(load):
    run = Recording().samples([0] * 8).samples([100] * 16, 70, temperature_c=64, power_w=350).gap(4)
    run.samples([50] * 8, 40).phase(0, "build").phase(7.9, "test").test("tests/a.py::test_b", 7.5, 23.5).end()
    assert text(load(run)).splitlines() == [
        "ci-gpu: 1 GPU for 36.0s: on average 62% utilization, peak 70.0 GiB",
        "",
        "GPU 0  NVIDIA H100",
        "  util   ▁▁▁▁▁▁▁▁████████████████····▅▅▅▅▅▅▅▅ mean 62%, max 100%",
        "  memory ▁▁▁▁▁▁▁▁████████████████····▅▅▅▅▅▅▅▅ peak 70.0 GiB of 80.0 GiB (88%)",
        "  time   busy 24.0s, idle 8.0s, unknown 4.0s",
        "  · is a time without a reading",
        "",
        "Tests",
        "  Test                Outcome            Need",
        "  tests/a.py::test_b   passed  about 70.0 GiB",
        "  Need is the least GPU memory in which the test can run by itself.",
        "",
        "At 70.0 GiB each, cache included, a device has room for 1 xdist worker",
        "(pytest -n 1). Some memory was only sampled, so a briefer peak may be higher.",
        "",
        "Phases",
        "  Phase   Time  Mean utilization  Peak memory",
        "  build   7.9s                0%        0 MiB",
        "  test   28.1s               83%     70.0 GiB",
        "",
        "Times without samples",
        "  - 4.0s at 24.0s: the driver did not answer",
    ]


@pytest.mark.parametrize("devices", [1, 16])
def test_the_largest_figures_fit_in_80_columns(load, devices):
    report = load(
        Recording(devices, interval_s=3600).samples([100] * 30, 288, total_gib=288).end(exit_status=137)
    )
    assert max(map(len, text(report).splitlines())) <= 80


def test_a_short_gap_and_a_short_peak_show_in_a_long_run(load):
    memory = [80 if tick == 450 else 1 for tick in range(1500)]
    summary = load(Recording().samples([1] * 1500, memory).gap(1).samples([0] * 1499).end())
    lines = Sparklines(summary, 10)
    assert lines.memory(summary.devices[0]) == "▂█▂▂▂·▁▁▁▁"
    assert lines.utilization(summary.devices[0]) == "▂▂▂▂▂·▁▁▁▁"


def test_unknown_is_never_shown_as_zero(load):
    report = load(Recording().samples([None] * 3, None, status="unsupported_mig").end())
    assert text(report).count("·" * 36 + " unknown") == 2
    assert "| unknown | unknown |" in markdown.render(report)
    (device,) = json.loads(rendered(json_report, report))["devices"]
    figures = ("utilization", "memory_used_bytes", "memory_used_percent", "memory_peak_bytes", "energy_j")
    assert [device[name] for name in figures] == [None] * 5
    assert (device["busy_s"], device["idle_s"], device["unknown_s"], device["coverage"]) == (0, 0, 3, 0)


def test_with_no_gpu_it_is_one_line(load):
    run = Recording([])
    report = load(run.add(Note(run.ns(0), "no driver")).end())
    assert text(report) == 'ci-gpu: No GPU was sampled ("no driver").\n'
    assert markdown.render(report).count("\n") == 1
    assert json.loads(rendered(json_report, report))["devices"] == []


@pytest.mark.parametrize(
    ("environ", "encoding", "terminal_is", "style"),
    [
        ({"LANG": "en_US.UTF-8"}, "utf-8", True, (True, True)),
        ({}, "utf-8", False, (False, True)),
        ({"NO_COLOR": "1"}, "utf-8", True, (False, True)),
        ({"TERM": "dumb"}, "latin-1", True, (False, False)),
        ({"LANG": "en_US.UTF-8", "LC_ALL": "C"}, "utf-8", True, (True, False)),
    ],
)
def test_style_follows_the_stream_and_the_locale(environ, encoding, terminal_is, style):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    stream.isatty = lambda: terminal_is
    assert terminal.style_for(stream, environ) == style


def test_colour_changes_no_word_and_ascii_has_none_other(load):
    report = load(*everywhere("naïve"))
    assert (
        text(report, colour=True) != text(report) == re.sub(r"\x1b\[[\d;]+m", "", text(report, colour=True))
    )
    assert text(report, unicode=False).isascii()


@pytest.mark.parametrize(
    ("delivery", "words"),
    [
        (Delivery(1), "1 batch sent."),
        (
            Delivery(2, 1, 0, "HTTP 503"),
            "2 batches sent, 1 unsent (\"HTTP 503\"); 'ci-gpu flush' sends the rest.",
        ),
        (Delivery(0, 0, 0, "2 were lost"), '0 batches sent ("2 were lost").'),
        (Delivery(2, 0, 3), "2 batches sent, 3 spans rejected by the receiver."),
    ],
)
def test_what_became_of_the_export(load, delivery, words):
    assert export_state(load(Recording().end())._replace(delivery=delivery)) == words


def test_every_format_labels_a_simulation_and_an_unnarrowed_host(load, tmp_path):
    run = Recording(simulated=True, narrowed_by=None).samples([1]).end()
    report = load(run)
    for page in (text(report, is_whole=True), markdown.render(report)):
        assert "SIMULATED" in page
        assert "No GPUs were assigned" in page
    fields = json.loads(rendered(json_report, report))
    assert (fields["simulated"], fields["narrowed_by"]) == (True, None)
    assert [(row["simulated"], row["narrowed_by"]) for row in rows(run.write(tmp_path))] == [
        ("simulated", "")
    ]


def test_a_killed_job_names_its_running_test(load):
    report = load(Recording().samples([1, 1]).test("tests/a.py::test_hangs", 0.5))
    assert re.search(r"Still running.*test_hangs", Page(markdown.render(report)).words)
    assert re.search(r"Still running.*test_hangs.*was killed", text(report), re.DOTALL)
    fields = json.loads(rendered(json_report, report))
    assert (fields["state"], fields["unfinished_tests"]) == ("killed", ["tests/a.py::test_hangs"])


def test_json_has_the_public_fields(load):
    run = Recording().samples([0, 100], [0, 8], temperature_c=[30, 60]).gap(2).phase(0, "build")
    fields = json.loads(rendered(json_report, load(run.holders(1, holder(100, 7)).test("t", 0.8, 1.2).end())))
    expected = {
        "format": 1,
        "duration_s": 4,
        "exit_status": 0,
        "narrowed_by": "CUDA_VISIBLE_DEVICES",
        "job": {
            "id": "42",
            "name": "unit tests",
            "url": "https://ci.example/42",
            "host": "node-1",
            "start": "2026-01-01T00:00:00Z",
        },
        "devices": [
            {
                "uuid": "GPU-0",
                "index": 0,
                "name": "NVIDIA H100",
                "vendor": "nvidia",
                "samples": 2,
                "coverage": 0.5,
                "busy_s": 1,
                "idle_s": 1,
                "unknown_s": 2,
                "utilization": {"min": 0, "mean": 50, "max": 100},
                "memory_used_bytes": {"min": 0, "mean": 4 * GIB, "max": 8 * GIB},
                "memory_used_percent": {"min": 0, "mean": 5, "max": 10},
                "temperature_c": {"min": 30, "mean": 45, "max": 60},
                "power_w": None,
                "energy_j": None,
                "memory_peak_bytes": 8 * GIB,
                "memory_total_bytes": 80 * GIB,
            }
        ],
        "gaps": [{"start_s": 2, "duration_s": 2, "reason": "timeout", "uuid": None}],
        "faults": [],
        "phases": [{"name": "build", "duration_s": 4, "memory_peak_bytes": 8 * GIB}],
        "tests": [
            {"id": "t", "outcome": "passed", "duration_s": 0.4}
            | {"memory_peak_bytes": 7 * GIB, "memory_basis": "process"}
        ],
        "findings": [{"code": "low_coverage"}],
        "delivery": {"sent": 0, "unsent": 0},
    }
    assert only_like(fields, expected) == expected


def only_like(value, model):
    if isinstance(model, dict):
        return {key: only_like(value[key], model[key]) for key in model}
    return [only_like(*pair) for pair in zip(value, model, strict=True)] if isinstance(model, list) else value


def test_csv_has_a_row_per_device_and_sample_and_leaves_unknown_empty(tmp_path):
    found = rows(Recording(2).samples([{0: 0, 1: None}], 1).gap(1).samples([7], None).end().write(tmp_path))
    assert [(r["time"], r["uuid"], r["utilization"], r["memory_used_bytes"]) for r in found] == [
        ("2026-01-01T00:00:00.000Z", "GPU-0", "0", str(GIB)),
        ("2026-01-01T00:00:00.000Z", "GPU-1", "", str(GIB)),
        ("2026-01-01T00:00:02.000Z", "GPU-0", "7", ""),
        ("2026-01-01T00:00:02.000Z", "GPU-1", "7", ""),
    ]


def test_csv_keeps_commas_and_quotes_inside_their_cells(tmp_path):
    name = 'a, "b"'
    run = Recording([gpu(name=name)]).samples([7], throttle_reasons=(name,), host={"process": name})
    (row,) = rows(run.end().write(tmp_path))
    assert (row["name"], row["throttle_reasons"], row["host_process"]) == (name, name, name)


@pytest.fixture(scope="module")
def tame_tags(tmp_path_factory):
    """The HTML tags of the Markdown for a job whose names are harmless."""
    folder = tmp_path_factory.mktemp("tame")
    segments = [run.write(folder) for run in everywhere("x")][-1]
    return Page(markdown.render(build_report(segments, Settings()))).tags


@pytest.mark.parametrize("name", HOSTILE, ids=range(len(HOSTILE)))
def test_names_stay_text(load, tmp_path, tame_tags, name):
    report = load(*everywhere(name))
    as_text = text(report) + text(report, is_whole=True)
    as_json, as_markdown = rendered(json_report, report), markdown.render(report)
    for line in (as_text + as_json + as_markdown).splitlines():
        assert line.isprintable()
        assert not line.lstrip().startswith("::")
        assert "##[" not in line
    assert json.loads(as_json)["tests"][0]["id"] == name

    page = Page(as_markdown)
    assert page.tags == tame_tags
    assert not re.search(r"@|:\w+:|www\.|://|\$", page.outside_code)

    cells = [cell for row in rows(next(everywhere(name)).write(tmp_path / "csv")) for cell in row.values()]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@")) or not cell.isprintable()]


@pytest.mark.parametrize("name", [*HOSTILE[:3], "tests/a.py::test_b[x-1]", " padded ", "a\\"])
def test_a_name_reads_the_same_on_the_page(name):
    assert name in Page(f"| a |\n| - |\n| {code(name)} |").words


def test_markdown_stays_under_the_sites_limit(load):
    name = "`|" * 500
    devices = [gpu(index, name=name, uuid=f"{name[:80]}{index}") for index in range(256)]
    runs = [Recording(devices, job=Job(name + host), start_s=len(host)) for host in ("a", "bb")]
    for run in runs:
        run.samples([1] * 2, 79, throttle_reasons=(name[:40],))
        for number in range(200):
            at_s = number / 200
            run.phase(at_s, name).test(name, at_s, 1.5, pid=number).fault(at_s, message=name, device=number)
    assert len(markdown.render(load(*runs)).encode()) < 1 << 20
