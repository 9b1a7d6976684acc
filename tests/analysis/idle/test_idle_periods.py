"""Unbroken idleness, of all devices and of some."""

import io
import json

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Gap, Sample
from ci_gpu.model.units import MIB, NS_PER_S
from ci_gpu.report.formats import json_report, markdown, terminal
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import Recording, gpu, on, rendered, summarize

COMPILING = on("cicc", 7.9)
DOWNLOADING = on("pip", 0.2, network_received_bytes_per_s=20 * MIB, disk_written_bytes_per_s=20 * MIB)


def periods(*runs):
    report = summarize(record for run in runs for record in run.records)
    return json.loads(rendered(json_report, report))["idle_periods"]


def picked(items, *keys):
    return [tuple(item[key] for key in keys) for item in items]


def two_pauses():
    """A download, a compile and a wait, and later a compile that is longer than each of them."""
    run = Recording(2).samples([0] * 100, host=DOWNLOADING).samples([0] * 120, host=COMPILING)
    run.samples([0] * 80, host={}).samples([90] * 20, host={}).samples([0] * 150, host=COMPILING)
    return run.phase(0, "install").phase(100, "build").phase(300, "tests").test("t.py::jit", 319, 470).end()


def test_a_period_is_unbroken_idleness_whatever_its_causes_and_phases():
    first, second = periods(two_pauses())
    assert picked([first, second], "start_s", "duration_s", "uuids", "phase", "test") == [
        (0, 300, ["GPU-0", "GPU-1"], None, None),
        (320, 150, ["GPU-0", "GPU-1"], "tests", "t.py::jit"),
    ]
    assert first["causes_s"] == {"network": 100, "cpu": 120, "waiting": 80}
    assert picked(first["parts"], "start_s", "duration_s", "cause", "process", "phase") == [
        (0, 100, "network", "pip", "install"),
        (100, 120, "cpu", "cicc", "build"),
        (220, 80, "waiting", None, "build"),
    ]


def summaries(run):
    """The log's and Markdown's text, each on one line."""
    report = summarize(run.records)
    texts = (terminal.render(report, terminal.Style()), rendered(markdown, report).replace("\\", ""))
    return [" ".join(text.split()) for text in texts]


def test_the_summaries_call_the_whole_period_the_longest():
    log, page = summaries(two_pauses())
    assert "The longest idle period of all GPUs was 5m00s, from 0.0s." in log
    assert "| 5m00s | 0.0s | all GPUs | CPU (cicc) 2m00s, network (pip) 1m40s, waiting 1m20s |" in page


@pytest.mark.parametrize(
    ("others", "host", "sentence", "row"),
    [
        (
            80,
            None,
            "GPU 1 sat idle for 2m00s, from 0.0s (other GPUs worked).",
            "| GPU 1 | other GPUs worked |",
        ),
        (None, {}, "(waiting 2m00s; GPU 0 could not be read).", "| waiting 2m00s; GPU 0 could not be read |"),
        (0, None, "The longest idle period of all GPUs was 2m00s, from 0.0s.", "| 2m00s | 0.0s | all GPUs |"),
    ],
    ids=["beside work", "beside a lost GPU", "without the host"],
)
def test_the_summaries_list_each_kind_of_period(others, host, sentence, row):
    log, page = summaries(Recording(2).samples([{0: others, 1: 0}] * 120, 9, host=host).end())
    assert sentence in log
    assert row in page


def test_periods_are_read_back_from_the_json():
    report = summarize(two_pauses().records)
    [read] = json_report.read(io.BufferedReader(io.BytesIO(rendered(json_report, report).encode())))
    assert picked(
        [period._asdict() for period in read.idle_periods], "duration_ns", "uuids", "causes_ns"
    ) == [(period.duration_ns, period.uuids, period.causes_ns) for period in report.idle_periods]
    assert [part.cause for part in read.idle_periods[0].parts] == ["network", "cpu", "waiting"]


def test_a_gap_breaks_a_period_and_a_late_tick_does_not():
    run = Recording(2).samples([{0: 0, 1: 50}] * 10)
    run.now_s += 0.2
    run.samples([{0: 0, 1: 50}] * 10).gap(1).samples([{0: 0, 1: 50}] * 6)
    assert picked(periods(run.end()), "start_s", "duration_s") == [(0, 20.2), (21.2, 6)]


def test_one_idle_gpu_is_listed_for_the_time_in_which_others_worked():
    but_3 = dict.fromkeys(range(8), 80) | {3: 0}
    run = Recording(8).samples([0] * 30 + [but_3] * 50 + [0] * 10 + [but_3] * 12 + [80], host=COMPILING)
    found = periods(run.end())
    assert picked(found, "start_s", "duration_s", "others_busy_s") == [(30, 72, 62), (0, 30, 0), (80, 10, 0)]
    assert picked(found[:1], "uuids", "causes_s") == [(["GPU-3"], None)]


def test_unused_gpus_share_one_period_and_a_staggered_start_makes_none():
    run = Recording(4).samples([{0: 80, 1: 0, 2: 0, 3: 0}] * 3 + [{0: 80, 1: 0, 2: 80, 3: 0}] * 20)
    assert picked(periods(run.end()), "duration_s", "uuids") == [(23, ["GPU-1", "GPU-3"])]


def test_when_a_gpu_is_lost_the_rest_have_their_cause():
    lost = Recording(3).samples([80] * 5, host={}).samples([{0: 0, 1: None, 2: 0}] * 20, host=COMPILING)
    hung = Recording(3).samples([80] * 5, host={}).samples([{0: 0, 1: None, 2: 0}] * 20, host=COMPILING)
    hung.add(*(Gap(hung.ns(second), NS_PER_S, "timeout", ("GPU-1",)) for second in range(5, 25)))
    for run in (lost, hung):
        assert picked(periods(run.end()), "duration_s", "uuids", "unknown_uuids", "causes_s") == [
            (20, ["GPU-0", "GPU-2"], ["GPU-1"], {"cpu": 20})
        ]


def test_the_finding_names_that_cause_and_charges_only_the_gpus_that_were_read(tmp_path):
    run = Recording(3).samples([80] * 10, 9, host={}).samples([{0: 0, 1: None, 2: 0}] * 90, 9, host=COMPILING)
    findings = build_report(run.end().write(tmp_path), Settings()).findings
    [message] = [finding.message for finding in findings if finding.code == "mostly_idle"]
    assert "The largest cause is work on the CPU (1m30s, 3m00s of GPU time)" in message


def test_devices_that_take_turns_to_be_read_make_no_period():
    assert periods(Recording(2).samples([{0: 0, 1: None}, {0: None, 1: 80}] * 20, host={}).end()) == []


def test_two_vendors_ticks_that_overtake_each_other_break_no_period():
    run = Recording([gpu(0), gpu(1, vendor="amd")])
    for second in range(20):
        run.add(Sample(run.ns(second + 0.01), (Reading("GPU-0", 0),)))
        run.add(Sample(run.ns(second + 0.02 * (second % 2)), (Reading("GPU-1", 0),)))
    assert picked(periods(run.end(20)), "duration_s", "unknown_uuids") == [(19.99, [])]


def test_without_the_host_a_period_has_no_cause_at_all():
    found = periods(Recording().samples([0] * 50).end())
    assert picked(found, "duration_s", "causes_s", "parts") == [(50, None, [])]


def test_the_longest_periods_are_listed_and_the_charts_get_all():
    run = Recording().samples([0, 50] * 300 + [0] * 9, host=COMPILING).end()
    plain, for_charts = (summarize(run.records, series=series) for series in (False, True))
    assert (len(plain.idle_periods), plain.idle_periods[0].duration_ns) == (100, 9 * NS_PER_S)
    assert for_charts.idle_periods == plain.idle_periods
    assert (len(plain.shorter_idle_periods), len(for_charts.shorter_idle_periods)) == (0, 201)


def test_a_late_period_is_listed_if_it_is_longer_than_the_shortest_listed():
    early = ([0] * 5 + [50]) * 99 + [0, 0, 50] * 150
    report = summarize(Recording().samples([*early, 0, 0, 0, 50]).end().records)
    assert [period.duration_ns // NS_PER_S for period in report.idle_periods] == [5] * 99 + [3]


def test_runs_side_by_side_give_each_devices_longest_and_nothing_about_the_others():
    runs = [Recording([gpu(n)], start_s=n).samples([0] * (9 + n) + [50], host={}).end() for n in (0, 1)]
    assert picked(periods(*runs), "duration_s", "uuids", "others_busy_s") == [
        (10, ["GPU-1"], None),
        (9, ["GPU-0"], None),
    ]
