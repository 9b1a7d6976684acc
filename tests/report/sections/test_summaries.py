"""What the summary in a job's log says first, and what it leaves out."""

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.model.job import Delivery
from ci_gpu.model.units import GIB, NS_PER_S
from ci_gpu.report.formats import html, markdown, terminal
from ci_gpu.report.types import ChangeReport, ChangesReport, PackingReport
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import Recording, holder, on, rendered

LONG_ID = "tests/kernels/attention/test_flash_attn.py::test_varlen_with_paged_kv[dtype{} - seq lens 77 128]"
FALLS = tuple(ChangeReport("test", LONG_ID.format(at), "memory_bytes", 9 * GIB, GIB) for at in range(8))
EXTRAS = {
    "alone": {},
    "exported": {"delivery": Delivery(sent=3)},
    "with a baseline": {"baseline": ChangesReport(3, None, FALLS, len(FALLS), ("new",), 1)},
    "packed": {"packing": PackingReport(40, 2, 60 * NS_PER_S, 200 * NS_PER_S, False, (), 0, (), 0)},
}


@pytest.fixture
def load(tmp_path):
    return lambda run: build_report(run.write(tmp_path), Settings(), series=True)


def log(report):
    return terminal.render(report, terminal.Style())


def eight_gpus(memory_gib=70, outcome="passed", **options):
    run = Recording(8, **options).gap(1, "starting").samples([0] * 9, host=on("cicc", 15))
    run.samples([50] * 20, memory_gib, host=on("python", 12))
    for device in range(8):
        run.holders(10, holder(100 + device, memory_gib), device=device)
        run.test(LONG_ID.format(device), 10.5, 29, outcome, pid=100 + device)
    return run.phase(0, "build").phase(10, "tests").end(exit_status=int(outcome != "passed"))


@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("memory_gib", [30, 70], ids=["with advice", "without"])
def test_a_healthy_job_on_8_gpus_takes_at_most_25_lines(load, memory_gib, extra):
    report = load(eight_gpus(memory_gib, narrowed_by=None))._replace(**EXTRAS[extra])
    text = log(report)
    assert len(text.splitlines()) <= 25
    assert all(f"GPU {device} " in text for device in range(8))
    assert ("advice: fits_smaller" in text) == (memory_gib == 30)
    left_out = text.splitlines()[-1].partition("'ci-gpu report' also shows: ")[2]
    assert ("Tests (the 3 heaviest of 8)" in text) != ("tests" in left_out)
    has_more_to_act_on = memory_gib == 30 or extra in ("with a baseline", "packed")
    assert has_more_to_act_on or "tests" not in left_out
    assert "phases" in left_out
    assert "Phases" in terminal.render(report, terminal.Style(), is_whole=True)


def test_two_gpus_give_up_their_large_charts_before_any_section(load):
    run = Recording(2).samples([50] * 20, 30).holders(0, holder(100, 30))
    for at in range(6):
        run.test(f"t{at}", 3 * at + 0.5, 3 * at + 2.5)
    text = log(load(run.phase(0, "tests").end()))
    assert "Peak on NVIDIA H100" in text
    assert ("Tests" in text, "Phases" in text, "also shows" in text) == (True, True, False)


def test_a_failed_job_loses_no_section_and_leads_with_what_to_act_on(load):
    text = log(load(eight_gpus(79, "failed")))
    order = ["ci-gpu: verdict", "ci-gpu: 8 GPUs", "warning: near_oom", "Utilization", "\nTests", "\nPhases"]
    places = [text.index(words) for words in order]
    assert places == sorted(places)


def test_a_tests_id_is_never_broken_or_cut(load):
    text = log(load(eight_gpus(79, "failed")))
    mentions = text.count("tests/kernels")
    assert mentions > 5  # in the table, the verdict and the finding
    assert sum(text.count(LONG_ID.format(device)) for device in range(8)) == mentions
    assert max(len(line) for line in text.splitlines() if "tests/kernels" not in line) <= 80


def test_lines_that_every_job_would_get_are_left_out(load):
    report = load(Recording(narrowed_by=None).gap(1, "starting").samples([50] * 99, 70, host={}).end())
    assert [line.split()[0] for line in log(report).splitlines() if line] == [
        "ci-gpu:",
        "GPU",
        "util",
        "memory",
        "time",
    ]
    assert "Export" not in markdown.render(report)


def test_an_export_that_failed_is_never_left_out(load):
    report = load(eight_gpus(30))._replace(delivery=Delivery(2, 1, 0, "HTTP 503"))
    assert "1 unsent" in log(report)


def test_a_column_that_is_nearly_all_unknown_is_left_out_with_its_explanation(load):
    report = load(eight_gpus())
    tests = [report.tests[0]._replace(id=f"t{at}") for at in range(10)]

    def page(known_count):
        measured = [test._replace(memory_own_bytes=GIB) for test in tests[:known_count]]
        return markdown.render(report._replace(tests=measured + tests[known_count:]))

    assert "Own memory" not in page(1)
    assert "| Own memory |" in page(5)
    assert "Own memory is the most" in page(5)


@pytest.mark.parametrize(
    ("basis", "need"),
    [("exact", "| 2.0 GiB"), ("lower_bound", "| at least 2.0 GiB"), ("sampled", "| about 2.0 GiB")],
)
def test_a_need_says_how_sure_it_is(load, basis, need):
    report = load(eight_gpus())
    test = report.tests[0]._replace(memory_need_bytes=2 * GIB, memory_need_basis=basis)
    assert need in markdown.render(report._replace(tests=[test]))


@pytest.mark.parametrize(
    ("run", "is_late"),
    [
        (Recording().gap(9, "starting").samples([5] * 9).end(), True),
        (Recording().gap(1, "starting").samples([5] * 9).end(), False),
        (Recording().samples([5] * 2).gap(9).samples([5] * 9).end(), False),
    ],
    ids=["late", "prompt", "a gap after the first samples"],
)
def test_a_late_first_sample_is_told(load, run, is_late):
    assert ("No sample came for the first" in log(load(run))) == is_late


def test_the_page_says_nothing_to_act_on_only_if_nothing_went_wrong(load):
    report = load(eight_gpus())
    growth = ChangesReport(3, None, (ChangeReport("job", "", "memory_bytes", GIB, 9 * GIB),), 1)
    assert "Nothing to act on" in rendered(html, report)
    for trouble in ({"baseline": growth}, {"state": "running", "has_failed_command": True}):
        assert "Nothing to act on" not in rendered(html, report._replace(**trouble))


def test_a_gpu_that_sat_idle_for_long_outlasts_the_table_of_tests(load):
    run = Recording(8, interval_s=10).samples([0] * 30, 30, host=on("cicc", 15))
    run.samples([50] * 30, 30, host={})
    run.samples([dict.fromkeys(range(8), 50) | {3: 0}] * 72, 30, host={}).holders(0, holder(100, 30))
    for at in range(9):
        run.test(f"t{at}", 100 * at + 5, 100 * at + 95)
    text = log(load(run.end()))
    assert "GPU 3 sat idle for 12m00s" in " ".join(text.split())
    assert "The longest idle period of all GPUs was 5m00s" in text
    assert "also shows: tests" in text
    assert len(text.splitlines()) <= 25


def test_the_line_of_memory_reaches_a_peak_that_no_sample_has(load):
    run = Recording().samples([50] * 36, 5.5).reads(10.4, 55.5).reads(10.6, 5.5)
    assert f"memory {'▂' * 10}▆{'▂' * 25} peak 55.5 GiB" in log(load(run.end()))
