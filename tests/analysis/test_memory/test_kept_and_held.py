"""The findings that go by what tests kept and held, on suites of which the counters are made up."""

import pytest

from ci_gpu.analysis.build_report import build_report, conclude
from ci_gpu.analysis.replay.summarizer import Summarizer
from ci_gpu.model.records import Counters, Failure
from ci_gpu.model.units import GIB
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import Recording, gib, gpu, holder

SMALL = 20 / 1024


class Process:
    """Adds one process's tests to a recording. They take a second each, and no reading sees their peaks."""

    def __init__(self, run, pid=100, start_s=0, framework="torch", packing=None):
        self.run = run
        self.identity = f"{pid}:1"
        self.now_s = start_s
        self.framework = framework
        self.packing = packing
        self.live_bytes = 0

    def test(self, keeps_gib=0, own_gib=1, held_gib=0, frees_gib=0, asks_gib=None):
        """`asks_gib` is a request that it is refused."""
        name = f"test_{self.identity[:3]}_{self.now_s}"
        start_bytes = self.live_bytes
        inherited_bytes = start_bytes - gib(frees_gib)
        self.live_bytes = inherited_bytes + gib(keeps_gib)
        peak_bytes = self.live_bytes + gib(own_gib)
        reserved_bytes = max(peak_bytes, gib(held_gib))
        counters = Counters(
            self.framework,
            "GPU-0",
            start_bytes=start_bytes,
            end_bytes=self.live_bytes,
            least_peak_bytes=peak_bytes,
            most_peak_bytes=peak_bytes,
            least_reserved_bytes=0,
            most_reserved_bytes=reserved_bytes,
            end_reserved_bytes=self.live_bytes,
            is_used=True,
            inherited_bytes=start_bytes,
            own_bytes=gib(own_gib),
            kept_bytes=gib(keeps_gib),
            alone_peak_bytes=gib(keeps_gib + own_gib),
        )
        self.run.mark(self.now_s + 0.1, "test_start", name, process=self.identity, packing=self.packing)
        if asks_gib:
            figures = (gib(asks_gib), gib(80), gib(80) - peak_bytes)
            self.run.add(
                Failure(self.run.ns(self.now_s + 0.5), "out_of_memory", name, self.identity, *figures)
            )
        end = {"counters": (counters,), "framework_peak_bytes": peak_bytes, "has_cache": True}
        outcome = "failed" if asks_gib else "passed"
        self.run.mark(self.now_s + 0.9, "test_end", name, process=self.identity, outcome=outcome, **end)
        self.now_s += 1
        return self

    def keep(self, *sizes_gib):
        for size_gib in sizes_gib:
            self.test(size_gib)
        return self

    def collect(self, *seconds, size_gib):
        """Frees all that the tests of those seconds kept, and says that it was their garbage."""
        for second in seconds:
            self.live_bytes -= gib(size_gib)
            counters = Counters(self.framework, "GPU-0", own_bytes=gib(size_gib))
            name = f"test_{self.identity[:3]}_{second}"
            self.run.mark(self.now_s - 0.05, "kept", name, process=self.identity, counters=(counters,))
        return self

    def end(self, collects_gib=0):
        counters = Counters(self.framework, "GPU-0", end_bytes=self.live_bytes - gib(collects_gib))
        return self.run.mark(self.now_s, "session_end", process=self.identity, counters=(counters,))


def job(seconds=12, **device):
    return Recording([gpu(**device)]).samples([50] * seconds)


def suite(seconds=12, **options):
    return Process(job(seconds), **options)


def workers(count, work, **options):
    run = job()
    for number in range(count):
        work(Process(run, 100 + number, **options), number).end()
    return run


def garbage(process, size_gib, count, rounds):
    """Cycles of references, which a collection frees now and then."""
    for _ in range(rounds):
        process.keep(*[size_gib] * count).test(frees_gib=size_gib * count)
    return process


@pytest.fixture
def load(tmp_path):
    return lambda run, **settings: build_report(run.end().write(tmp_path), Settings(**settings))


def message(report, code):
    return "".join(finding.message for finding in report.findings if finding.code == code)


HARMLESS = {
    "a cached model": suite().keep(8, 0, 0).end(),
    "a model that the last test loads": suite().keep(0, 8).end(),
    "three cached models": suite().keep(2, 3, 5, 0).end(),
    "four cached models": suite().keep(2, 3, 5, 8, 0).end(),
    "four models of one size, each reused": suite().keep(2, 0, 2, 0, 2, 0, 2, 0).end(),
    "four models, and workspaces": suite().keep(2, 1 / 32, 3, 1 / 32, 5, 8, 0).end(),
    "four models, and specks": suite().keep(2, 3, 5, 8, *[0.001] * 6).end(),
    "nine models, each reused": suite(20).keep(*[s for n in range(1, 10) for s in (n, 0)]).end(),
    "a cached model in each worker": workers(6, lambda process, _: process.keep(4, 0)),
    "a leak of no weight": suite().keep(*[SMALL] * 10).end(),
    "garbage that the end collects": suite().keep(*[2] * 6).end(collects_gib=12),
    "garbage before a model": suite().keep(*[0.5] * 5, 4, 0).collect(*range(5), size_gib=0.5).end(),
    "the same, where blocks cannot be listed": suite().keep(*[0.5] * 5, 4, 0).end(collects_gib=2.5),
    "small garbage beside a model": garbage(suite(90).keep(8), SMALL, 9, 8).end(),
    "a request that fits no device": suite().keep(8).test(asks_gib=90).end(),
    "a failure before the model": suite().test(asks_gib=80).keep(8).end(),
    "garbage in the way": suite().keep(50).test(asks_gib=40).end(collects_gib=50),
    "a full device before the model": suite().test(own_gib=78).keep(8).end(),
    "a model of an earlier session": Process(suite().keep(50).end(), 101, 3).test(own_gib=78).end(),
}
HARMFUL = {
    "a leak": (
        suite().keep(2, 2, 2).end(),
        "2.0 GiB that it did not start with (6.0 GiB with 2 other tests)",
    ),
    "a leak after a model": (suite().keep(8, 0, 1, 1, 1, 1, 0).end(), "(4.0 GiB with 3 other tests)"),
    "a leak, and as much garbage": (
        suite().keep(*[1] * 6, 2, 2, 2).collect(6, 7, 8, size_gib=2).end(),
        "1.0 GiB that it did not start with (6.0 GiB with 5 other tests)",
    ),
    "a leak now and then": (suite(20).keep(*[1, 0, 0] * 5).end(), "grew test after test"),
    "a leak of any size": (suite().keep(*range(1, 10)).end(), "(45.0 GiB with 8 other tests)"),
    "small amounts": (suite(70).keep(8, *[SMALL] * 60, 0).end(), "(1.2 GiB with 59 other tests)"),
    "a leak in each worker": (workers(4, lambda process, _: process.keep(0.1, 0.1, 0.1)), "(1.2 GiB with 11"),
    "a later failure": (suite().keep(50).test(asks_gib=40).end(), '"test_100_1" later ran out of memory'),
    "a nearly full device": (
        suite().keep(50).test(own_gib=27).end(),
        '"test_100_1" later nearly filled GPU 0',
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_memory_that_is_kept_and_harms_nobody_is_no_finding(load, name):
    assert message(load(HARMLESS[name]), "memory_left_behind") == ""


@pytest.mark.parametrize("name", HARMFUL)
def test_growth_and_shortage_are_findings(load, name):
    run, words = HARMFUL[name]
    assert words in message(load(run), "memory_left_behind")


def test_a_devices_peak_has_what_the_counters_prove_and_no_refused_request(load):
    run = Recording().samples([50] * 3, 0.5).holders(0, holder(100, 0.5))
    report = load(Process(run).test(own_gib=4, held_gib=5).test(asks_gib=90).run.reads(2.5, 0.5))
    assert report.memory_peak_bytes == gib(5.5)
    assert report.tests[0].was_running_at(report.devices[0].memory_peak_time_ns)


def test_garbage_is_own_memory_and_a_cached_model_is_not(load):
    tests = load(suite().keep(2, 4).collect(0, size_gib=2).end()).tests
    assert [(test.memory_own_bytes / GIB, test.memory_kept_bytes / GIB) for test in tests] == [(3, 0), (1, 4)]


# With no reading of a context, a process is taken to have 1 GiB outside its allocator.
HELD = {
    "a spike that no reading saw": (suite().test(own_gib=20).end(), 21, 3),
    "fragments": (suite().test(own_gib=11, held_gib=17).end(), 18, 4),
    "workers that may peak at once": (
        workers(
            2, lambda process, number: process.test(own_gib=[20, 1][number]).test(own_gib=[1, 10][number])
        ),
        32,
        3,
    ),
    "sessions in turn": (Process(suite().test(own_gib=20).end(), 101, 3).test(own_gib=10).end(), 21, 3),
    "keepers in two workers": (workers(2, lambda process, number: process.keep(8 + number, 0)), 38, 3),
    "packed keepers": (workers(3, lambda process, _: process.keep(5, 0), packing="beside"), 19, None),
}


@pytest.mark.parametrize("name", HELD)
def test_sizes_and_workers_go_by_what_was_held(load, name):
    run, held_gib, worker_count = HELD[name]
    report = load(run, sizes=tuple((f"{size}", size * GIB) for size in range(1, 72)))
    assert f"The peak of {held_gib}.0 GiB" in message(report, "fits_smaller")
    assert f'fits "{int(held_gib * 1.1) + 1}"' in message(report, "fits_smaller")
    assert report.xdist_workers == worker_count


@pytest.mark.parametrize(("framework", "label"), [("torch", '"small"'), ("jax", '"large"'), ("vllm", "")])
def test_a_framework_that_takes_a_share_of_its_device_gets_room_for_that(load, framework, label):
    run = suite(framework=framework).test(own_gib=9).end()
    advice = message(load(run, sizes=(("small", 12 * GIB), ("large", 16 * GIB))), "fits_smaller")
    assert label in advice
    assert bool(advice) == bool(label)


@pytest.mark.parametrize(("mode", "count"), [("Default", 36), ("Exclusive_Process", 1)])
def test_an_exclusive_device_has_room_for_one_worker(load, mode, count):
    report = load(Process(job(inventory={"compute_mode": mode})).test().end())
    assert report.xdist_workers == count
    assert f"(pytest -n {count})" in report.xdist_advice


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("NVIDIA H100 80GB HBM3", "H100 MIG 1g.10gb"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB MIG 1g.10gb"),
        ("NVIDIA A100-PCIE-40GB", "A100 40GB MIG 1g.5gb"),
        ("NVIDIA H100 NVL", "T4"),
        ("NVIDIA GH200 480GB", "T4"),
        ("NVIDIA RTX PRO 6000", "T4"),
    ],
)
def test_a_slice_is_one_of_the_jobs_own_card(load, name, label):
    advice = message(load(Process(job(name=name)).test(own_gib=3).end()), "fits_smaller")
    assert f'"{label}"' in advice


@pytest.mark.parametrize(("framework", "fires"), [("jax", True), ("vllm", True), ("torch", False)])
def test_counters_name_the_framework_that_preallocates(load, framework, fires):
    run = Recording().samples([50] * 4, [0, 60, 60, 60])
    report = load(Process(run, framework=framework).test().end())
    assert bool(message(report, "preallocated")) == fires


def test_a_sidecar_that_sends_no_test_spans_comes_to_the_same_findings(load):
    run = workers(2, lambda process, _: process.keep(1, 1, 1).test(own_gib=4))
    whole = load(run)
    summarizer = Summarizer(timelines=False, tests=False)
    for record in run.records:
        summarizer.add(record)
    assert [finding.code for finding in whole.findings] == ["memory_left_behind", "fits_smaller"]
    assert conclude(summarizer.finish(), Settings()).findings == whole.findings
