"""Each cause is given on its evidence, and not to the nearest job that lacks it."""

import json

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.inprocess.constants import DIED
from ci_gpu.model.records import Counters, End, Failure, OomKill
from ci_gpu.model.units import GIB, NS_PER_S
from ci_gpu.report.formats import html, json_report, markdown, terminal
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import Recording, holder, rendered

NEIGHBOUR = holder(7, 50, owner="foreign", name="train")


def job(memory_gib=4, ticks=30):
    return Recording().samples([10 + tick for tick in range(ticks)], memory_gib)


def still(then=0):
    run = Recording(stall_after_ns=5 * NS_PER_S).samples([0] * 12, 8)
    return run.samples([10 + tick for tick in range(then)], 8)


def error(run, at_s, kind="out_of_memory", test="t", **fields):
    return run.add(Failure(run.ns(at_s), kind, test, "100:1", **fields))


def refused(run, **fields):
    return error(run.test("t", 5, 10, "failed"), 9.5, **{"requested_bytes": 40 * GIB} | fields)


def withheld(run):
    run.mark(5, "test_start", "t", process="100:1", packing="beside")
    return error(
        run.mark(10, "test_end", "t", process="100:1", outcome="rerun"), 9.5, requested_bytes=90 * GIB
    )


def killed(run, at_s):
    return run.add(OomKill(run.ns(at_s)))


def ended(run, **fields):
    return run.add(End(run.ns(run.now_s), **fields))


def reserving(size_gib):
    size_bytes = size_gib * GIB
    return Counters(
        "torch", end_bytes=size_bytes, most_reserved_bytes=size_bytes, end_reserved_bytes=size_bytes
    )


CASES = {
    "a pass": (refused(job()).fault(3).end(), None),
    "a signal to watch": (ended(job(), reason="signal"), None),
    "an unknown status": (job().end(exit_status=None), None),
    "a plain failure": (job().end(exit_status=1), ("other", False, "exit status 1")),
    "a packed test that was never run alone": (
        withheld(job()).end(exit_status=1),
        ("out_of_memory", False, '"t"'),
    ),
    "one that -x left unconfirmed": (
        withheld(job()).test("u", 11, 12, "failed").end(exit_status=2),
        ("other", False, '1 test failed: "u"'),
    ),
    "a full device alone": (job(79.5).end(exit_status=1), ("other", False, "GPU 0 was full when")),
    "GitHub's word": (ended(job(), reason="stop", job_status="failure"), ("other", False, "failed.")),
    "a cancel": (ended(job(), reason="stop", job_status="cancelled"), ("other", False, "cancelled")),
    "a killed sampler": (job().test("t", 5), ("other", False, 'Still running then: "t"')),
    "a fault": (job().fault(28).end(exit_status=1), ("node_fault", True, "fell off the bus")),
    "an application's XID": (job().fault(28, "application").end(exit_status=1), ("other", False, "")),
    "a fault after the failure": (
        job().test("t", 1, 2, "failed").fault(20).end(exit_status=1),
        ("other", False, ""),
    ),
    "a failure on either side of a fault": (
        job().test("t", 1, 2, "failed").fault(20).test("u", 19, 21, "failed").end(exit_status=1),
        ("node_fault", False, '1 more test failed for another reason: "t"'),
    ),
    "a fault that tests outlived": (
        job().fault(2).test("t", 5, 10).test("u", 11, 20, "failed").end(exit_status=1),
        ("other", False, ""),
    ),
    "a fault of a device that the job did without": (
        Recording(2)
        .samples([{0: 50, 1: 0}] * 30, {0: 4, 1: 0})
        .fault(2, device=1)
        .test("t", 5, 10)
        .test("u", 11, 20, "failed")
        .end(exit_status=1),
        ("other", False, ""),
    ),
    "a failure, a pass, and then a fault": (
        job()
        .test("t", 1, 18, "failed")
        .test("v", 18.1, 19.9)
        .fault(20)
        .test("u", 19.95, 21, "failed")
        .end(exit_status=1),
        ("node_fault", False, '1 more test failed for another reason: "t"'),
    ),
    "a kill by the kernel": (killed(job(), 29).end(exit_status=137), ("host_out_of_memory", False, "RAM")),
    "any other SIGKILL": (job().end(exit_status=137), ("other", False, "Nothing")),
    "a kill long before": (killed(job(), 2).end(exit_status=137), ("other", False, "perhaps not")),
    "a kill beside a plain failure": (killed(job(), 29).end(exit_status=1), ("other", False, "perhaps not")),
    "a killed worker": (
        killed(job(), 5.2).test("t", 1, 5, DIED).end(exit_status=1),
        ("host_out_of_memory", False, 'in test "t"'),
    ),
    "a hang": (still().end(exit_status=143), ("stall", False, "hung")),
    "a rest": (still(then=20).end(exit_status=1), ("other", False, "")),
    "a test that timed out": (
        still(then=20).test("t", 0, 12, "failed").end(exit_status=1),
        ("stall", False, 'Test "t" hung'),
    ),
    "a rest in a test that passed": (
        still().test("t", 0, 11.5).test("u", 11.6, 11.7, "failed").end(exit_status=1),
        ("other", False, ""),
    ),
    "a neighbour": (
        refused(job(50).holders(0, NEIGHBOUR), total_bytes=80 * GIB, free_bytes=30 * GIB).end(exit_status=1),
        ("out_of_memory", True, '50.0 GiB by a neighbour: "train"'),
    ),
    "a neighbour, and a wrong result too": (
        refused(job(50).holders(0, NEIGHBOUR)).test("u", 11, 12, "failed").end(exit_status=1),
        ("out_of_memory", False, "another reason"),
    ),
    "nobody that was seen": (refused(job()).end(exit_status=1), ("out_of_memory", False, "is not known")),
    "the process's own limit": (
        refused(job(), allowed_bytes=8 * GIB).end(exit_status=1),
        ("out_of_memory", False, "a limit of 8.0 GiB"),
    ),
    "a second attempt that passed": (
        refused(job()).test("t", 11, 12).end(exit_status=1),
        ("other", False, ""),
    ),
    "a second attempt that failed otherwise": (
        error(job().test("t", 5, 10, "rerun"), 9).test("t", 11, 12, "failed").end(exit_status=1),
        ("other", False, ""),
    ),
    "cuBLAS on a full device": (
        refused(job(), kind="cublas_allocation", counters=reserving(79)).end(exit_status=1),
        ("out_of_memory", False, ""),
    ),
    "cuBLAS on an empty one": (
        refused(job(), kind="cublas_allocation", counters=reserving(3)).end(exit_status=1),
        ("other", False, "bad index"),
    ),
    "a bad kernel": (refused(job(79), kind="illegal_access").end(exit_status=1), ("crash", False, "illegal")),
}


@pytest.fixture
def load(tmp_path):
    return lambda run, **settings: build_report(run.write(tmp_path), Settings(**settings))


@pytest.mark.parametrize(("run", "expected"), CASES.values(), ids=CASES)
def test_the_verdict(load, run, expected):
    verdict = load(run).verdict
    assert (verdict and verdict[:2]) == (expected and expected[:2]), verdict
    assert not expected or expected[2] in verdict.message


def test_every_summary_opens_with_it_and_says_the_fault_once(load):
    report = load(job().fault(28).end(exit_status=1))
    text, page = terminal.render(report, terminal.Style()), rendered(html, report).partition("<main>")[2]
    assert text.startswith("ci-gpu: verdict: node_fault (hardware_fault)\n")
    assert markdown.render(report).startswith("### ci-gpu: verdict: node_fault")
    assert page.lstrip().startswith('<section id="verdict"')
    assert [" ".join(each.split()).count("had a hardware fault") for each in (text, page)] == [1, 1]
    document = json.loads(rendered(json_report, report))
    assert list(document)[:2] == ["format", "verdict"]
    assert [finding["code"] for finding in document["findings"]] == ["hardware_fault"]
