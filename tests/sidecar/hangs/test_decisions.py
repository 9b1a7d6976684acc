"""When a job is suspected, when it may be ended, and what is announced at once."""

import itertools
from types import SimpleNamespace

import pytest

from ci_gpu.cli.main import main
from ci_gpu.model.records import Alert, PythonProcess
from ci_gpu.model.stacks import Frame
from ci_gpu.model.units import GIB, NS_PER_S
from ci_gpu.recording.codec import MAX_LINE_BYTES, encode
from ci_gpu.settings.declarations import Settings
from ci_gpu.sidecar.hangs.grouping import group_processes, only_waits
from ci_gpu.sidecar.hangs.members import JobMembers, Member
from ci_gpu.sidecar.hangs.observation import Observation
from ci_gpu.sidecar.hangs.suspicion import Suspicions
from ci_gpu.sidecar.memory_alert import MemoryAlert
from ci_gpu.system import procfs
from tests.analysis.hangs.stacks import ALL_REDUCE, looked, own
from tests.support.recordings import Recording, on


def hooked(run):
    return run.add(PythonProcess(run.ns(0), "100:1"))


def follow(run, **settings):
    """Returns the Suspicions, the second at which it first suspects the job, and that suspicion."""
    start, *records = run.records
    suspicions = Suspicions(SimpleNamespace(settings=Settings(**settings), watched=None), start)
    for record in records:
        suspicions.add(record)
        if suspicion := suspicions.at(record.time_ns):
            return suspicions, (record.time_ns - start.time_ns) // NS_PER_S, suspicion
    return suspicions, None, None


def ticks(utilizations, memory_gib=8, **figures):
    return Recording().samples(utilizations, memory_gib, **figures)


@pytest.mark.parametrize(
    ("run", "suspected_s", "observed_s"),
    [
        (hooked(ticks([0] * 310)), 300, 6),
        (ticks([0] * 310), 300, 6),
        (hooked(ticks([0] * 310, 0)), 300, 6),
        (hooked(ticks([100] * 310)), 150, 150),
        (hooked(ticks([0] * 310, host=on("python", 1))), 150, 150),
        (hooked(ticks([0] * 410, host=[on("python", 1)] * 100 + [{}] * 310)), 400, 6),
        (ticks([100] * 310), None, None),
        (hooked(ticks([90, 100] * 155)), None, None),
        (hooked(ticks([0] * 310, host=on("nvcc", 1))), None, None),
        (hooked(ticks([0] * 310).test("t", 100, 200)), None, None),
        (hooked(ticks([0] * 200).gap(1).samples([0] * 200, 8)), None, None),
        (hooked(ticks([0] * 310).mark(290, "cancelled")), None, None),
    ],
    ids=[
        "idle",
        "idle without the hook",
        "before any memory",
        "a flat load",
        "a busy CPU",
        "idle after a busy CPU",
        "a flat load without the hook",
        "work",
        "a compile",
        "tests go on",
        "unsampled time",
        "shutting down",
    ],
)
def test_when_a_job_is_suspected(run, suspected_s, observed_s):
    _, at_s, suspicion = follow(run)
    assert (at_s, suspicion and suspicion.duration_ns / NS_PER_S) == (suspected_s, observed_s)


@pytest.fixture
def baseline(tmp_path):
    """On main, the job takes 50 s, and its tests "quick" and "slow" take 2 s and 40 s."""
    ticks([50] * 50).test("quick", 1, 3).test("slow", 4, 44).end().write(tmp_path / "main")
    path = str(tmp_path / "baseline.json")
    assert main(["baseline", "add", path, str(tmp_path / "main")], {}) == 0
    return path


@pytest.mark.parametrize(
    ("tests", "suspected_s"), [(["quick"], 60), (["slow"], 120), (["quick", "slow"], 120), (["new"], 300)]
)
def test_a_baseline_makes_an_overdue_test_suspect_sooner(baseline, tests, suspected_s):
    run = hooked(ticks([0] * 310))
    for pid, name in enumerate(tests):
        run.test(name, 0, pid=pid)
    _, at_s, suspicion = follow(run, baseline=baseline)
    assert (at_s, suspicion.is_overdue) == (suspected_s, suspected_s < 300)


@pytest.mark.parametrize(
    ("test", "stall_s", "is_longer"),
    [("slow", 41, True), ("slow", 39, False), ("new", 999, False), (None, 51, True), (None, 49, False)],
)
def test_whether_main_ever_took_as_long(baseline, test, stall_s, is_longer):
    run = ticks([50, 60]).test(test, 0) if test else ticks([50, 60])
    suspicions, _, _ = follow(run, baseline=baseline)
    assert suspicions.is_longer_than_ever(stall_s * NS_PER_S) == is_longer
    assert not follow(run, baseline=baseline + "-missing")[0].is_longer_than_ever(stall_s * NS_PER_S)


def member(rank, pid=1, parent="9:1", world_size=3):
    stat = procfs.stat(1)._replace(pid=(1 << 23) + pid)
    return Member(stat, PythonProcess(0, f"{pid}:1", parent, rank, world_size))


def observed(rank, *threads, spins=False, in_one_call=False, pid=1):
    reader = SimpleNamespace(is_in_one_call=in_one_call)
    return SimpleNamespace(
        member=member(rank, pid),
        threads=threads,
        is_spinning=spins,
        reader=reader,
        waits_on=None,
        why_no_stack=None,
    )


WORK = own("work")
IN_C = {"spins": True, "in_one_call": True}


@pytest.mark.parametrize(
    ("processes", "is_loaded", "may_be_ended"),
    [
        ([observed(None, WORK)], False, True),
        ([observed(None, WORK, spins=True)], False, False),
        ([observed(None, WORK, **IN_C), observed(None, WORK)], True, False),
        ([observed(0, ALL_REDUCE, spins=True), observed(1, WORK, spins=True)], False, True),
        ([observed(0, WORK), observed(0, WORK, spins=True)], False, False),
        ([observed(0, WORK, **IN_C), observed(1, WORK, **IN_C)], False, False),
        ([observed(0, WORK, **IN_C), observed(1, WORK, **IN_C)], True, True),
        ([observed(0, WORK, spins=True), observed(1, WORK, spins=True)], True, False),
    ],
    ids=[
        "asleep",
        "a lone spin",
        "a long call without ranks",
        "a rank waits for the spin",
        "only its own rank waits",
        "all ranks compile",
        "all ranks wait for their devices",
        "all ranks loop on one line",
    ],
)
def test_whether_a_job_that_stands_still_may_be_ended(processes, is_loaded, may_be_ended):
    assert only_waits(processes, is_device_loaded=is_loaded) == may_be_ended


JOINING = (Frame("/usr/lib/python3.11/threading.py", 1, "join"), *WORK)


@pytest.mark.parametrize(
    ("main_stacks", "other_stacks", "outcome"),
    [
        ([WORK, WORK], [own("beat"), own("beat")], "still"),
        ([WORK, WORK], [own("beat", 1), own("beat", 2)], "unknown"),
        ([JOINING, JOINING], [own("step", 1), own("step", 2)], "moving"),
        ([own("step", 1), own("step", 2)], [own("beat"), own("beat")], "moving"),
    ],
    ids=["all threads wait", "a heartbeat moves", "a joined thread moves", "the main thread moves"],
)
def test_which_threads_show_that_a_process_is_at_work(main_stacks, other_stacks, outcome):
    dumps = itertools.cycle(zip(main_stacks, other_stacks, strict=True))
    reader = SimpleNamespace(ask=lambda **_: None, read_answer=lambda **_: [next(dumps)], answered_bytes=0)
    asleep = member(None)._replace(stat=member(None).stat._replace(state=b"S"))
    observation = Observation([asleep], {asleep.key: reader}, "inbox")
    for _ in range(6):
        observation.look([asleep], is_device_loaded=False, is_gentle=False)
    assert observation.outcome(is_device_loaded=False) == outcome


def test_a_ranks_data_loader_is_not_taken_for_the_rank():
    youngest_first = [
        observed(0, WORK, pid=3),
        observed(1, ALL_REDUCE, pid=2),
        observed(0, ALL_REDUCE, pid=1),
    ]
    groups = group_processes(youngest_first)
    assert [(group.ranks, group.frames) for group in groups] == [((0, 1), ALL_REDUCE), ((), WORK)]


def test_only_ranks_of_the_present_launch_count_as_ended():
    job = JobMembers(None)
    live = [member(0, pid=1), member(2, pid=3)]
    others = [member(1, pid=2), member(3, pid=4, world_size=4), member(4, pid=5, parent="8:1", world_size=8)]
    for each in live + others:
        job.add(each.hooked)
    assert job.ended_ranks(live) == (1,)


def test_the_stacks_of_a_huge_job_fit_into_one_record():
    def deep(name):
        return tuple(Frame("é" * 500, line, name) for line in range(100))

    processes = [observed(rank, *(deep(f"{rank}_{n}") for n in range(8)), pid=rank) for rank in range(70)]
    groups = group_processes(processes)
    assert all(group.frames for group in groups)
    assert len(encode(0, looked(Recording(), 1, "still", *groups).records[-1])) < MAX_LINE_BYTES


@pytest.mark.parametrize(
    ("held_gib", "free_gib", "alert_count"),
    [(58, 4, 1), (50, 12, 0), (10, 4, 0)],
    ids=["tight", "room", "a neighbour's"],
)
def test_a_lack_of_host_memory_is_announced_once(held_gib, free_gib, alert_count):
    alerts = []
    listener = MemoryAlert(SimpleNamespace(alert=alerts.append))
    run = ticks([0] * 3, host={"memory_bytes": held_gib * GIB, "memory_free_bytes": free_gib * GIB})
    for record in run.records:
        listener.notice(record)
    message = (
        "The job holds 58.0 GiB of the host's memory, which leaves 4.0 GiB of its limit of 64.0 GiB: "
        "it may be killed."
    )
    assert alerts == [Alert(run.ns(1), "host_near_oom", message)] * alert_count
