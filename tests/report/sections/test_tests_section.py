"""How a summary shows a test's ranks, and the time before the first test."""

import json

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.model.records import Counters, PythonProcess
from ci_gpu.model.units import GIB
from ci_gpu.report.blocks import Name, Room
from ci_gpu.report.formats import html, json_report, markdown, terminal
from ci_gpu.report.sections import tests
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import Recording, rendered


@pytest.fixture
def load(tmp_path):
    return lambda run: build_report(run.end().write(tmp_path), Settings())


def on_ranks(run, name, start_s, sizes_gib, failing=()):
    for rank, size_gib in enumerate(sizes_gib):
        process = f"{100 + rank}:1"
        counters = Counters("torch", "0", is_used=True, own_bytes=size_gib * GIB, kept_bytes=0)
        outcome = "failed" if rank in failing else "passed"
        run.mark(start_s, "test_start", name, process=process, rank=rank, session=process)
        run.mark(start_s + 1, "test_end", name, process=process, outcome=outcome, counters=(counters,))
    return run


def job():
    return Recording().samples([50] * 20, 4)


def rows(section):
    table = section.blocks[0]
    assert table.headers[:4] == ["Test", "Rank", "Outcome", "Own memory"]
    return [(row[0].text if isinstance(row[0], Name) else row[0], *row[1:4]) for row in table.rows]


def test_ranks_share_a_row_as_far_as_they_agree(load):
    run = on_ranks(job(), "even", 1, [8] * 4)
    on_ranks(run, "uneven", 3, [2, 2, 1, 2], failing=[2])
    report = load(on_ranks(run, "light", 5, [1] * 4))
    section = tests.section(report, Room(most_rows=2, is_wide=False))
    assert section.title == "Tests (the 2 heaviest of 3)"
    assert rows(section) == [
        ("even", "0-3", "passed", "8.0 GiB"),
        ("uneven", "2", "failed", "1.0 GiB"),
        ("", "0-1, 3", "passed", "2.0 GiB"),
    ]
    assert report.xdist_advice is None
    document = json.loads(rendered(json_report, report))
    assert sorted(test["rank"] for test in document["tests"] if test["id"] == "even") == [0, 1, 2, 3]


def test_many_different_ranks_share_a_row_by_outcome(load):
    report = load(on_ranks(job(), "t", 1, range(1, 9), failing=[0]))
    section = tests.section(report, Room(most_rows=5, is_wide=False))
    assert rows(section) == [("t", "0", "failed", "1.0 GiB"), ("", "1-7", "passed", "8.0 GiB")]
    assert "the figures of the heaviest" in terminal.render(report, terminal.Style())


def started(run, pid, start_s, first_test_s, session="s"):
    run.add(PythonProcess(run.ns(start_s), f"{pid}:1"))
    for number in range(2):
        run.mark(first_test_s + number, "test_start", f"t{number}", process=f"{pid}:1", session=session)
        run.mark(first_test_s + number + 0.5, "test_end", f"t{number}", process=f"{pid}:1", outcome="passed")
    return run


@pytest.mark.parametrize(
    ("run", "sentence"),
    [
        (started(job(), 100, 1, 9), "before the first test took 8.0s, 40% of the job."),
        (
            started(started(started(job(), 100, 1, 5), 101, 2, 7), 102, 10, 14),
            "before the first test of 3 processes took 10.0s, 50% of the job. The slowest took 5.0s.",
        ),
        (started(job(), 100, 1, 1.5), None),
        (started(job(), 100, 1, 9, session=None), None),
        (job().test("t", 9, 10), None),
    ],
    ids=["one process", "at once and in a row", "too brief", "ci-gpu test", "without the hook"],
)
def test_the_time_before_the_first_test_is_in_every_format(load, run, sentence):
    report = load(run)
    for text in (terminal.render(report, terminal.Style()), markdown.render(report), rendered(html, report)):
        if sentence is None:
            assert "before the first test" not in text
        else:
            assert sentence in " ".join(text.split())
