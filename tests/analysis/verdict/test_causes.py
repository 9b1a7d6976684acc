"""The first cause is told from its victims, and from the errors that a job survived."""

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.inprocess.constants import DIED
from ci_gpu.inprocess.printed_errors import find_errors
from ci_gpu.model.records import Failure, OomKill, PythonProcess
from ci_gpu.model.units import GIB, MIB
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import Recording, gpu, holder

OOM = "out_of_memory"
INVENTORY = {"runtime_version": "12.4", "compute_capability": "9.0", "compute_mode": "Exclusive_Process"}
NEIGHBOUR = holder(7, 50, owner="foreign", name="train")
REQUEST = {"requested_bytes": 40 * GIB, "total_bytes": 80 * GIB, "free_bytes": 20 * GIB}


class Job(Recording):
    """A job of 30 s, unless `memory_gib` is a longer list."""

    def __init__(self, memory_gib=(4,) * 30, inventory=INVENTORY, **run):
        super().__init__([gpu(inventory=inventory)], **run)
        self.samples([10 + tick % 50 for tick in range(len(memory_gib))], list(memory_gib))

    def exit(self, at_s, kind, pid=200, since_s=1, runner=None, **fields):
        """An exception ends a process that has the hook. `runner` is the pid of the test's process."""
        self.add(PythonProcess(self.ns(since_s), f"{pid}:1", test_process=runner and f"{runner}:1"))
        return self.add(Failure(self.ns(at_s), kind, "", f"{pid}:1", seen_in="exit", **fields))

    def raises(self, name, at_s, kind, pid=100, rank=None, **fields):
        """A test that fails with an error."""
        self.mark(at_s - 0.4, "test_start", name, process=f"{pid}:1", rank=rank)
        self.add(Failure(self.ns(at_s), kind, name, f"{pid}:1", rank=rank, **fields))
        return self.mark(at_s + 0.1, "test_end", name, process=f"{pid}:1", outcome="failed", rank=rank)

    def serves(self, name, start_s, at_s, **fields):
        """A test that fails just after this time. `fields` are those of its own error."""
        self.test(name, start_s, at_s + 1, "failed")
        return self.add(
            Failure(self.ns(at_s + 0.5), fields.pop("kind", "unrecognized"), name, "100:1", **fields)
        )

    def drives(self, last_failed_pid=None, pid=150, **fields):
        """A Python program exits, and says which child it collected last, if that one failed."""
        return self.add(PythonProcess(self.ns(0.5), f"{pid}:1", last_failed_pid=last_failed_pid, **fields))

    def crash(self, at_s, pid=300, parent=200, rank=None):
        """A parent learns that its child has died of SIGSEGV."""
        self.add(PythonProcess(self.ns(1), f"{pid}:1", f"{parent}:1", rank))
        crash = Failure(self.ns(at_s), "signal", "", f"{parent}:1", seen_in="exit", signal=11, child_pid=pid)
        return self.add(crash)

    def logged(self, kind, **fields):
        return self.add(Failure(self.ns(self.now_s), kind, seen_in="log", **fields))


@pytest.fixture
def judge(tmp_path):
    def judge(job, status=1, **settings):
        return build_report(job.end(exit_status=status).write(tmp_path / "job"), Settings(**settings)).verdict

    return judge


# The fields of an error, and the cause, the retry and some words of its verdict.
KINDS = [
    ("gpu_hang", {}, "node_fault", True, "ROCm reported"),
    ("device_assert", {}, "crash", False, "CUDA_LAUNCH_BLOCKING=1"),
    ("illegal_access", {}, "crash", False, "compute-sanitizer"),
    ("signal", {"signal": 11}, "crash", False, "crashed with SIGSEGV"),
    (
        "driver_too_old",
        {"build_cuda_version": 13000},
        "environment",
        False,
        "the driver supports CUDA 12.4, and the build is for CUDA 13.0",
    ),
    ("no_kernel_image", {}, "environment", False, '"NVIDIA H100" (compute capability 9.0)'),
    ("no_device", {}, "environment", False, "although ci-gpu saw 1 GPU"),
    ("device_busy", {}, "environment", False, 'compute mode "Exclusive_Process"'),
    ("cuda_before_fork", {}, "environment", False, "started before a fork"),
    ("port_in_use", {"port": 29500}, "environment", False, "port 29500"),
    ("shared_memory_full", {"total_bytes": 64 * MIB}, "environment", False, "/dev/shm, whose size is 64 MiB"),
    ("disk_full", {"total_bytes": GIB, "free_bytes": 0}, "environment", False, "0 MiB of 1.0 GiB was free"),
    ("download", {"http_status": 429}, "environment", True, "status 429"),
    ("download", {"http_status": 503}, "environment", True, "status 503"),
    ("download", {}, "environment", True, "lost its connection"),
    ("download", {"http_status": 404}, "environment", False, "Check the file's address"),
]


@pytest.mark.parametrize("seen_in", ["test", "exit", "log"])
@pytest.mark.parametrize(("kind", "fields", "cause", "retry", "words"), KINDS, ids=[row[0] for row in KINDS])
def test_each_kind_wherever_it_is_seen(judge, seen_in, kind, fields, cause, retry, words):
    jobs = {
        "test": Job().raises("t", 20, kind, rank=1, **fields),
        "exit": Job().exit(20, kind, rank=1, **fields),
        "log": Job().logged(kind, rank=1, **fields),
    }
    verdict = judge(jobs[seen_in])
    assert (verdict.cause, verdict.kind, verdict.retry, verdict.ranks) == (cause, kind, retry, (1,))
    assert words in verdict.message
    assert verdict.tests == (("t",) if seen_in == "test" else ())
    assert (verdict.when and verdict.when.start_ns) == (None if seen_in == "log" else 20e9)
    assert find_errors(verdict.message) == [], "a job's log may hold an earlier verdict"


@pytest.mark.parametrize("kind", [OOM, "download", "signal"])
def test_a_job_that_passed_has_no_cause(judge, kind):
    assert judge(Job().exit(29, kind).logged(kind), status=0) is None


@pytest.mark.parametrize(("status", "cause"), [(1, OOM), (2, OOM), (3, "other"), (124, OOM)])
def test_a_status_that_no_exception_gives_is_another_commands(judge, status, cause):
    assert judge(Job().exit(29, OOM), status=status).cause == cause


LONG = (4,) * 200
LOST = {"is_about_other_process": True}
CHILD = {"pids_under_python": (200,)}
# The job, and the cause, the ranks and some words of its verdict.
STORIES = {
    "a rank runs out of memory, and its peer and the launcher follow": (
        Job().exit(20, OOM, rank=1).exit(21, "peer_lost", 201, rank=0).exit(22, "child_failed", 199),
        (OOM, (1,), "Rank 1 ran out"),
    ),
    "a rank's own exception, long before its peer times out": (
        Job(LONG).exit(20, "unrecognized", rank=1).exit(198, "collective_timeout", 201, rank=0),
        ("other", (1,), "Rank 1 failed first"),
    ),
    "a rank that fails before its peer has started": (
        Job().exit(2, OOM, rank=1).exit(9, "peer_lost", 201, since_s=3, rank=0),
        (OOM, (1,), "Rank 1"),
    ),
    "a rank's test fails, and its peer's next test times out": (
        Job().raises("t", 5, "unrecognized", rank=1).raises("u", 20, "collective_timeout", 101, rank=0),
        ("other", (1,), 'Test "t" on rank 1 failed first'),
    ),
    "a rank's crash is reported after its peer's error": (
        Job().exit(20, "peer_lost", rank=0).exit(22, "signal", 199, rank=1, signal=11),
        ("crash", (1,), "Rank 1 crashed with SIGSEGV"),
    ),
    "a child's crash, and then the job's end": (
        Job().crash(29, rank=1).drives(300, pid=200),
        ("crash", (1,), "Rank 1 crashed"),
    ),
    "a child's crash that its parent ignores": (Job().crash(29), ("other", None, "gone past")),
    "a child's crash that the job got over": (Job().crash(5), ("other", None, "crashed at 5.0s")),
    "a child's crash, which its launcher reports too": (
        Job().crash(28).exit(29, "signal", signal=11, rank=1),
        ("crash", (1,), "Rank 1 crashed"),
    ),
    "a crash at the exit of tests that had failed": (
        Job().raises("t", 5, "unrecognized", pid=300).crash(29),
        ("other", None, "Nothing"),
    ),
    "a worker's crash in a test, which xdist collects at the end": (
        Job(LONG).test("t", 5, 6, DIED, pid=300).test("u", 7, 190).crash(199),
        ("crash", None, 'test "t" crashed with SIGSEGV'),
    ),
    "a worker's crash after its tests": (
        Job().test("t", 5, 6, pid=300).test("u", 5, 6, pid=301).crash(29),
        ("other", None, "Nothing"),
    ),
    "a shared server's crash, which fails the later tests too": (
        Job().raises("t", 5, "signal", signal=11).raises("u", 6, "signal", signal=11),
        ("crash", None, "1 more test failed in the same way."),
    ),
    "a crash that a test provoked": (
        Job().test("t", 25, 29).crash(28, parent=100),
        ("other", None, "Nothing"),
    ),
    "a server's crash in the teardown of a test that had failed": (
        Job().raises("t", 5, "unrecognized").crash(5.05, parent=100),
        ("other", None, "Nothing"),
    ),
    "the kernel kills a rank": (
        Job().add(OomKill(Job().ns(20))).exit(22, "killed", 199, rank=1),
        ("host_out_of_memory", (1,), "the kernel killed"),
    ),
    "a subprocess, and then its test's lost connection": (
        Job().serves("t", 5, 9, **LOST).exit(9, OOM, since_s=6, runner=100),
        (OOM, None, 'A process of test "t"'),
    ),
    "a server that reports just after its test has": (
        Job().serves("t", 5, 9, **LOST).exit(9.7, OOM, since_s=6, runner=100),
        (OOM, None, 'A process of test "t"'),
    ),
    "a subprocess, and then its test's CalledProcessError": (
        Job().serves("t", 5, 9, kind="child_failed").exit(9, OOM, since_s=6, runner=100),
        (OOM, None, 'A process of test "t"'),
    ),
    "a subprocess that a test provoked, before an assertion": (
        Job().serves("t", 5, 9).exit(9, "download", since_s=6, runner=100),
        ("other", None, "a failed download at 9.0s, but nothing shows that this failed the test."),
    ),
    "a rank that a test provoked, before an assertion": (
        Job().serves("t", 5, 9).exit(9, OOM, since_s=6, runner=100, rank=1),
        ("other", None, "nothing shows"),
    ),
    "a crash that a test provoked, before an assertion": (
        Job().serves("t", 5, 9).crash(9, parent=100),
        ("other", None, "crashed at 9.0s, but nothing shows"),
    ),
    "a crash, and then its test's check of the status": (
        Job().serves("t", 5, 9, **LOST).crash(9, parent=100),
        ("crash", None, "SIGSEGV"),
    ),
    "a provoked error, and then another subprocess's own": (
        Job()
        .serves("t", 5, 9, kind="child_failed")
        .exit(7, OOM, since_s=6, runner=100)
        .exit(9, "unrecognized", 201, since_s=8, runner=100),
        ("other", None, "nothing shows"),
    ),
    "a provoked error, and then the test's own": (
        Job().serves("t", 5, 9, kind="disk_full").exit(9, OOM, since_s=6, runner=100),
        ("environment", None, "a disk full"),
    ),
    "a rank of a test that never ended": (
        Job().test("t", 5).exit(9, OOM, since_s=6, runner=100, rank=1),
        (OOM, (1,), "Rank 1"),
    ),
    "a subprocess of a test that never ended": (
        Job().test("t", 5).exit(9, OOM, since_s=6, runner=100),
        ("other", None, "nothing shows"),
    ),
    "the command of `ci-gpu test`": (
        Job()
        .mark(5, "test_start", "t", process="100:1", runner="command")
        .mark(10, "test_end", "t", process="100:1", outcome="failed")
        .exit(9, OOM, since_s=6, runner=100),
        (OOM, None, 'A process of test "t"'),
    ),
    "a probe that its script ignores": (
        Job().exit(29, "download", is_ignored=True),
        ("other", None, "a failed download at 29.0s, but the job may have gone past it."),
    ),
    "ranks that their script ignores": (
        Job().exit(28, OOM, rank=1, is_ignored=True).exit(29, "child_failed", 199, is_ignored=True),
        ("other", None, "gone past"),
    ),
    "a probe that its Python driver ignores": (
        Job().exit(29, "download", **CHILD).drives(201),
        ("other", None, "gone past"),
    ),
    "ranks whose launcher a Python driver ignores": (
        Job().exit(29, OOM, rank=1, pids_under_python=(200, 199)).drives(200, pid=199).drives(),
        ("other", None, "gone past"),
    ),
    "a subprocess that a test went past, before it lost another": (
        Job().serves("t", 5, 9, survived_pids=(200,), **LOST).exit(9, OOM, since_s=6, runner=100, **CHILD),
        ("other", None, "nothing shows"),
    ),
    "a probe that a script went past, before it lost a connection": (
        Job().exit(20, OOM, since_s=3, **CHILD).exit(21, "unrecognized", 150, survived_pids=(200,), **LOST),
        ("other", None, "gone past"),
    ),
    "a log's traceback that the script went past": (
        Job().logged(OOM, is_ignored=True),
        ("other", None, "A log mentions"),
    ),
    "a subprocess that a script provoked, before its own exception": (
        Job().exit(20, OOM, since_s=3).exit(21, "unrecognized", 201, since_s=2),
        ("other", None, "gone past"),
    ),
    "a subprocess of a test that passed": (
        Job().test("t", 5, 10).exit(9, OOM, since_s=6, runner=100).raises("u", 12, "unrecognized"),
        ("other", None, "Nothing"),
    ),
    "a subprocess of another worker's test that passed": (
        Job(inventory={})
        .test("t", 5, 10)
        .exit(9, OOM, since_s=6, runner=100)
        .test("u", 5, 10, "failed", pid=101),
        ("other", None, "Nothing"),
    ),
    "a script that the job outlived by minutes": (Job(LONG).exit(20, OOM), ("other", None, "gone past")),
    "a script before the one that failed": (
        Job().exit(5, OOM).exit(20, "unrecognized", 201, since_s=6),
        ("other", None, "gone past"),
    ),
    "a script before tests that passed": (
        Job().exit(5, OOM).test("t", 6, 7),
        ("other", None, "gone past"),
    ),
    "a probe that its script went past": (
        Job().exit(20, "no_device").add(PythonProcess(Job().ns(21), "200:1", has_script_gone_on=True)),
        ("other", None, "ended on a missing GPU at 20.0s, but the job may have gone past"),
    ),
    "a server, and then its client": (
        Job().exit(20, OOM, is_ignored=True).exit(21, "unrecognized", 201, since_s=2, **LOST),
        (OOM, None, "A process ran out"),
    ),
    "a server's log, for a test that lost its connection": (
        Job().raises("t", 5, "unrecognized", **LOST).logged(OOM),
        (OOM, None, '1 test failed: "t"'),
    ),
    "a server's log, beside a test's assertion": (
        Job().raises("t", 5, "unrecognized").logged(OOM),
        ("other", None, "A log mentions a lack of GPU memory"),
    ),
    "a log's mention, and nothing else": (
        Job().logged("gpu_hang", may_be_caught=True),
        ("other", None, "may have got over it"),
    ),
    "a log's mention, beside a test's own error": (
        Job().raises("t", 5, "unrecognized").logged(OOM, may_be_caught=True),
        ("other", None, "may have got over it"),
    ),
    "a log's copy of an error that a script went past": (
        Job(LONG).exit(20, OOM).logged(OOM),
        ("other", None, "gone past"),
    ),
    "a log's copy of an error that failed a test of CTest": (
        Job(LONG).exit(20, OOM).logged(OOM, is_in_failed_test=True),
        (OOM, None, "A log shows"),
    ),
    "a log's copy of an error that a test provoked": (
        Job().test("t", 5, 10).exit(9, OOM, since_s=6, runner=100).logged(OOM),
        ("other", None, "Nothing"),
    ),
    "a fault of a kernel before a lack of memory": (
        Job().raises("t", 5, "illegal_access").raises("u", 6, OOM),
        ("crash", None, "1 later test failed too"),
    ),
    "two tests out of memory": (
        Job().raises("t", 5, OOM).raises("u", 6, OOM),
        (OOM, None, '1 more test ran out of memory too: "u"'),
    ),
    "no hook, and a full GPU": (Job([4] * 20 + [79] * 9 + [0]), ("other", None, "GPU 0 was full when it")),
    "no hook, and a GPU that was full long ago": (
        Job([79] * 5 + [4] * 25),
        ("other", None, "explains it. To let ci-gpu see the error, turn on --python-hook for Python, or"),
    ),
    "a log with no known error": (
        Job().logged("unrecognized"),
        ("other", None, "turn on --python-hook for Python."),
    ),
}


@pytest.mark.parametrize(("job", "expected"), STORIES.values(), ids=STORIES)
def test_the_first_cause(judge, job, expected):
    verdict = judge(job)
    assert (verdict.cause, verdict.ranks) == expected[:2], verdict
    assert expected[2] in verdict.message
    assert not (verdict.cause == "other" and verdict.retry)


@pytest.mark.parametrize("kind", sorted({OOM, *(row[0] for row in KINDS)}))
def test_an_error_that_is_only_mentioned_is_named_in_other_words(judge, kind):
    message = judge(Job().logged(kind, may_be_caught=True)).message
    assert "A log mentions" in message
    assert find_errors(message) == [], "a job's log may hold an earlier verdict"


CHECK = {**LOST, "is_check_of_process": True}
IN_TEST = {"since_s": 6, "runner": 100, **CHILD}
PROVEN = {
    "a driver checks the status": Job().exit(28, "download", **CHILD).exit(29, "child_failed", 150, **CHECK),
    "a test checks the status": Job().serves("t", 5, 9, **CHECK).exit(9, "download", **IN_TEST),
    "it checks this command": Job()
    .serves("t", 5, 9, checked_pid=200, **CHECK)
    .exit(9, "download", **IN_TEST),
    "tox exits after its command": Job().exit(29, "download", **CHILD).drives(200, is_tox=True),
}
GUESSED = {
    "a driver exits after its child": Job().exit(29, "download", **CHILD).drives(200),
    "it checks another command": Job()
    .serves("t", 5, 9, checked_pid=7, **CHECK)
    .exit(9, "download", **IN_TEST),
    "a test waits in vain": Job().serves("t", 5, 9, **LOST).exit(9, "download", **IN_TEST),
    "it has printed the error too": Job()
    .serves("t", 5, 9, kind="download", is_guess=True, **LOST)
    .exit(9, "download", **IN_TEST),
    "a client loses its connection": Job().exit(20, "download").exit(21, "unrecognized", 201, **LOST),
    "a log ends on it": Job().logged("download", is_guess=True),
}


@pytest.mark.parametrize("name", [*PROVEN, *GUESSED])
def test_a_guess_says_so_and_is_never_retried(judge, name):
    verdict = judge({**PROVEN, **GUESSED}[name])
    assert (verdict.kind, verdict.retry) == ("download", name in PROVEN)
    assert ("Nothing proves" in verdict.message) == (name in GUESSED)


def test_a_poisoned_context_blames_its_first_test_and_the_one_before(judge):
    job = Job(LONG).test("before", 1, 2).test("beside", 2.1, 2.2, pid=101)
    for number in range(150):
        job.raises(f"victim{number}", 3 + number, "device_assert")
    verdict = judge(job)
    assert verdict.tests == ("victim0", "before")
    assert "149 later tests failed too" in verdict.message
    assert "another reason" not in verdict.message


@pytest.mark.parametrize(("status", "kind"), [(139, "signal"), (134, "signal"), (143, None), (11, None)])
def test_the_signal_of_the_jobs_own_command(judge, status, kind):
    verdict = judge(Job().test("t", 5, 29, DIED), status)
    assert (verdict.kind, verdict.tests) == (kind, ("t",))


def test_a_retry_is_not_advised_if_a_test_would_fail_again(judge):
    assert not judge(Job().raises("t", 5, "download", http_status=503).raises("u", 6, "unrecognized")).retry


@pytest.mark.parametrize(("mains", "retry"), [("13.0", True), ("12.8", False), ("12.4", False)])
def test_an_old_driver_is_retried_if_main_passed_with_one_that_is_new_enough(judge, program, mains, retry):
    Job(inventory={"runtime_version": mains}).end().write(program.recording)
    program.run("baseline", "add", "base.json", program.recording)
    job = Job().exit(20, "driver_too_old", build_cuda_version=13000)
    assert judge(job, baseline=str(program.cwd / "base.json")).retry == retry


HOLDERS = {
    "a neighbour, for a script": (
        Job([59] * 30).holders(0, NEIGHBOUR, holder(200, 9)).exit(20, OOM, **REQUEST),
        ('50.0 GiB by a neighbour: "train" (pid 7, user "ci"); 9.0 GiB by the process itself', True),
    ),
    "the script itself": (
        Job([60] * 30).holders(0, holder(200, 60)).exit(20, OOM, **REQUEST),
        ("60.0 GiB by the process itself. The process needs more than this GPU has", False),
    ),
    "an earlier test's server, for a later test's": (
        Job([60] * 30)
        .test("first", 1, 5)
        .holders(2, holder(150, 60, 100))
        .serves("second", 10, 20, **LOST)
        .exit(20, OOM, since_s=11, runner=100, **REQUEST),
        ('60.0 GiB by an earlier test or a shared fixture: "python" (pid 150', False),
    ),
    "the test's own first server": (
        Job([0] * 12 + [60] * 18)
        .serves("t", 10, 20, **LOST)
        .holders(12, holder(150, 60, 100))
        .exit(20, OOM, since_s=13, runner=100, **REQUEST),
        ("60.0 GiB by other processes of that test", False),
    ),
    "a neighbour, for a log": (
        Job([50] * 10 + [59] * 10 + [50] * 10)
        .holders(0, NEIGHBOUR)
        .holders(10, NEIGHBOUR, holder(200, 9, name="llama"))
        .holders(20, NEIGHBOUR)
        .logged(OOM, requested_bytes=40 * GIB),
        ("Held at its fullest: 50.0 GiB by a neighbour", True),
    ),
    "two programs at once, for a log": (
        Job([70] * 20 + [0] * 10)
        .holders(0, holder(200, 40, name="a"), holder(201, 30, name="b"))
        .holders(20)
        .logged(OOM, requested_bytes=20 * GIB),
        ("Run fewer of those processes at once", False),
    ),
}


@pytest.mark.parametrize(("job", "expected"), HOLDERS.values(), ids=HOLDERS)
def test_who_held_the_memory(judge, job, expected):
    verdict = judge(job)
    assert expected[0] in verdict.message
    assert (verdict.retry, verdict.uuids) == (expected[1], ("GPU-0",))
