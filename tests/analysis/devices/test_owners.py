"""On a host whose devices nothing has narrowed, only the job's count."""

import io
import json
import re
from types import SimpleNamespace

import pytest

import ci_gpu
from ci_gpu.analysis.build_report import build_report
from ci_gpu.analysis.devices.owners import DeviceOwners
from ci_gpu.cli.main import main
from ci_gpu.model.records import Counters, Gap, Processes
from ci_gpu.model.units import GIB, NS_PER_S
from ci_gpu.report.formats import html, json_report, markdown, terminal
from ci_gpu.settings.declarations import Settings
from ci_gpu.sidecar.hangs.suspicion import Suspicions
from tests.support.recordings import JOB, Recording, holder, rendered

OWN = holder(100, 2)
NEIGHBOUR = holder(7, 77, owner="foreign", name="train")
STRANGER = holder(8, 77, owner="unknown")
CONTAINED = STRANGER._replace(lineage=("1:1",))  # it has another pid inside its container
HIDDEN = STRANGER._replace(lineage=())  # its pid is a host's, seen from a container
DISPLAY = holder(3, 0.004, owner="foreign", name="Xorg")


def host(*lists, ticks=10, own_utilization=20, **options):
    """A device for each list of processes. The first is lightly used, and any other that is in use fully."""
    run = Recording(len(lists), **{"narrowed_by": None, "stall_after_ns": 5 * NS_PER_S} | options)
    used_gib = {place: sum(p.memory_bytes for p in each) / GIB for place, each in enumerate(lists)}
    for tick in range(ticks):
        loads = {place: 90 + tick % 2 if used_gib[place] > 1 else 0 for place in used_gib}
        run.samples([loads | {0: own_utilization}], used_gib)
    for place, processes in enumerate(lists):
        run.holders(0, *processes, device=place)
    return run


def unreadable(run, at_s, device):
    return run.add(Processes(run.ns(at_s), f"GPU-{device}", None))


def in_container():
    return {"job": JOB._replace(resource={"container.id": "c0ffee"})}


@pytest.fixture
def load(tmp_path):
    return lambda run: build_report(run.write(tmp_path), Settings())


# The recording, and each device's owner: the job, a neighbour, or unknown.
OWNERS = {
    "a neighbour beside the job": (host([OWN], [NEIGHBOUR]), "jn"),
    "and a device that nobody used": (host([OWN], [NEIGHBOUR], []), "jn?"),
    "and one of a stranger": (host([OWN], [NEIGHBOUR], [STRANGER]), "jn?"),
    "both on the job's device": (host([OWN], [NEIGHBOUR, OWN]), "jj"),
    "the job comes to it later": (host([OWN], [NEIGHBOUR]).holders(8, NEIGHBOUR, OWN, device=1), "jj"),
    "only counters show that": (
        host([OWN], [NEIGHBOUR]).test("t", 1.1, 1.2, counters=(Counters("torch", "GPU-1", is_used=True),)),
        "jj",
    ),
    "a stranger beside the neighbour": (host([OWN], [NEIGHBOUR, STRANGER]), "j?"),
    "its list can no longer be read": (unreadable(host([OWN], [NEIGHBOUR]), 5, 1), "j?"),
    "it is lost, with its list": (unreadable(host([OWN], [NEIGHBOUR]), 9.5, 1), "jn"),
    "the job was seen on none": (host([], [NEIGHBOUR]), "??"),
    "memory was taken before the job": (host([OWN], [STRANGER]).began(0.1), "j?"),
    "the same in a container": (host([OWN], [STRANGER], **in_container()).began(0.1), "jj"),
    "the job itself had taken it": (host([], [OWN]).began(0.1), "jj"),
    "a stranger comes later": (host([OWN], [STRANGER], []), "j??"),
    "while the job uses none": (host([], [STRANGER]), "??"),
    "to the job's own device": (host([OWN, STRANGER], []), "jj"),
    "a container is no sign of a neighbour": (host([OWN], [CONTAINED], []), "jjj"),
    "unless another job may have started it": (host([OWN], [CONTAINED._replace(is_contested=True)]), "j?"),
    "unless it was there before": (host([OWN], [CONTAINED]).began(0.1), "j?"),
    "nor is a pid that cannot be looked up": (host([OWN], [HIDDEN]), "jj"),
    "a display server is none": (host([OWN], [DISPLAY]), "jj"),
    "under a mask": (host([OWN], [NEIGHBOUR], narrowed_by="CUDA_VISIBLE_DEVICES"), "jj"),
    "the only device": (host([NEIGHBOUR]), "j"),
}


@pytest.mark.parametrize(("run", "expected"), OWNERS.values(), ids=OWNERS)
def test_whose_each_device_is(run, expected):
    owners = DeviceOwners()
    for record in run.records:
        owners.add(record)
    letters = dict.fromkeys(owners.neighbours, "n") | dict.fromkeys(owners.unknown, "?")
    assert "".join(letters.get(device.uuid, "j") for device in run.devices) == expected


def test_the_report_is_that_of_a_host_without_the_neighbours_device(tmp_path):
    def document(run, folder):
        (tmp_path / folder).mkdir()
        run.began(0.1).phase(0.2, "fit").test("t", 0.5, 8.5, "failed").end(exit_status=1)
        return json.loads(rendered(json_report, build_report(run.write(tmp_path / folder), Settings())))

    shared = host([OWN], [NEIGHBOUR]).fault(8, device=1).reads(3.5, {0: 2, 1: 79})
    shared.add(Gap(shared.ns(4), NS_PER_S, "timeout", ("GPU-1",)))
    beside, alone = document(shared, "shared"), document(host([OWN]).reads(3.5, 2), "alone")
    assert beside["left_out_devices"] == [
        {"uuid": "GPU-1", "index": 1, "name": "NVIDIA H100", "host": "node-1", "hardware_faults": 1}
    ]
    assert beside | {"left_out_devices": []} == alone
    assert (alone["memory_peak_bytes"], alone["verdict"]["cause"]) == (2 * GIB, "other")
    assert [device.uuid for device in ci_gpu.load(tmp_path / "shared").devices] == ["GPU-0"]


def test_the_report_says_what_it_left_out_and_what_is_unknown(load):
    report = load(host([OWN], [NEIGHBOUR], []).fault(3, device=1).end())
    page = re.sub("</?a[^>]*>", "", rendered(html, report))
    for output in (terminal.render(report, terminal.Style()), rendered(markdown, report), page):
        text = " ".join(output.split())
        assert "GPU 1 was left out" in text
        assert "A hardware fault on GPU 1 is not" in text
        assert "the owner of GPU 2 is unknown" in text


def test_what_one_run_shows_holds_for_the_hosts_other_runs(tmp_path):
    host([], [NEIGHBOUR]).end().write(tmp_path)
    report = build_report(host([OWN], [NEIGHBOUR], start_s=60).end().write(tmp_path), Settings())
    assert (report.memory_peak_bytes, len(report.left_out_devices)) == (2 * GIB, 1)


def test_nothing_is_concluded_from_a_device_of_unknown_owner(load):
    run = host([OWN], [NEIGHBOUR, STRANGER._replace(memory_bytes=GIB, lineage=())])
    report = load(run.phase(0.2, "fit").test("t", 0.5, 8.5, "failed").fault(8, device=1).end(exit_status=1))
    assert (report.findings, report.verdict.cause, report.verdict.retry) == ((), "other", False)
    assert "GPU 1 had a hardware fault, but whether it is the job's is unknown" in report.verdict.message
    for part in (report, *report.phases, *report.tests):
        assert (part.memory_peak_bytes, part.utilization_mean) == (None, None)
    assert report.tests[0].memory_need_bytes is None
    [read_back] = json_report.read(io.BufferedReader(io.BytesIO(rendered(json_report, report).encode())))
    assert [device.owner_is_unknown for device in read_back.devices] == [False, True]


def test_a_fault_of_the_jobs_own_device_is_still_the_nodes(load):
    verdict = load(host([OWN], [NEIGHBOUR]).fault(9).end(exit_status=1)).verdict
    assert (verdict.cause, verdict.retry, verdict.uuids) == ("node_fault", True, ("GPU-0",))


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (host([OWN], []), "All of the host's count as its own"),
        (host([OWN, NEIGHBOUR]), "GPU 0 counts as this job's, and its figures include a neighbour's use"),
    ],
)
def test_beside_a_node_fault_the_report_says_that_the_device_counts_as_the_jobs(load, run, words):
    report = load(run.fault(9).end(exit_status=1))
    assert report.verdict.cause == "node_fault"
    assert words in rendered(markdown, report).replace("\\", "")


@pytest.mark.parametrize(
    ("run", "flags", "status"),
    [
        (host([OWN], [NEIGHBOUR]), "--max-memory 4GiB --fail-on near_oom,foreign_process", 0),
        (host([OWN], [NEIGHBOUR]), "--max-memory 1GiB", 1),
        (host([OWN], [NEIGHBOUR]), "--min-utilization 50", 1),
        (host([OWN], [NEIGHBOUR], []), "--max-memory 4GiB --fail-on near_oom", 0),
        (host([OWN], [NEIGHBOUR], []), "--fail-on unused_device", 3),
        (host([OWN], [NEIGHBOUR], []).fault(3, device=2), "--fail-on hardware_fault", 3),
        (host([OWN], [NEIGHBOUR], [STRANGER]), "--fail-on near_oom", 3),
        (host([OWN], [NEIGHBOUR], [STRANGER], own_utilization=0), "--fail-on stall", 3),
        (host([], [NEIGHBOUR]), "--max-memory 80GiB", 3),
        (host([OWN], [NEIGHBOUR], [STRANGER]), "--max-memory 4GiB", 3),
        (host([OWN], [NEIGHBOUR], [STRANGER]), "--max-memory 1GiB", 1),
        (host([OWN], [NEIGHBOUR], []), "--min-utilization 10", 3),
    ],
)
def test_gates(tmp_path, run, flags, status):
    run.end().write(tmp_path)
    assert main(["check", str(tmp_path), *flags.split()], {}) == status


def still_stranger():
    run = Recording(3, narrowed_by=None, stall_after_ns=5 * NS_PER_S)
    run.samples([0] * 10, {0: 0, 1: 77, 2: 77})
    return run.holders(0, NEIGHBOUR, device=1).holders(0, STRANGER, device=2)


def hung_beside_a_restless_neighbour():
    run = host([OWN], [NEIGHBOUR], own_utilization=0)
    for tick in range(10):
        run.reads(tick + 0.5, {0: 2, 1: 70 + tick % 2})
    return run.add(Gap(run.ns(4), NS_PER_S, "timeout", ("GPU-1",)))


@pytest.mark.parametrize(
    ("run", "is_hung"),
    [
        (hung_beside_a_restless_neighbour(), True),
        (host([OWN], [NEIGHBOUR]), False),
        (host([OWN], [OWN], own_utilization=0), False),
        (still_stranger(), False),
    ],
    ids=["beside a neighbour's work", "at work", "at work on its other device", "a stranger stands still"],
)
def test_only_the_jobs_devices_show_a_hang_live_and_afterwards(load, run, is_hung):
    suspicions = Suspicions(SimpleNamespace(settings=Settings(), watched=None), run.records[0])
    for record in run.records[1:]:
        suspicions.add(record)
    assert bool(suspicions.detector.stalls) == is_hung
    assert load(run.end(exit_status=143)).verdict.cause == ("stall" if is_hung else "other")
