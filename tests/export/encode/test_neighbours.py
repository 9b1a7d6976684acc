"""A collector learns of a neighbour no more than a count and a size."""

import pytest

from ci_gpu.export.flush import Flusher
from ci_gpu.model.job import WireOptions
from ci_gpu.model.records import Failure
from ci_gpu.model.units import GIB, NS_PER_S
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.clock import Clock
from tests.support.recordings import Recording, holder
from tests.support.waiting import TIMEOUT_S

WIRE = WireOptions(batch_interval_ns=10 * NS_PER_S, test_spans=True)
OWN = holder(100, 2)


def neighbour(size_gib, owner="foreign"):
    return holder(4242424, size_gib, owner=owner, name="secret-model", user="mallory")


@pytest.fixture
def flush(tmp_path, receiver):
    """Sends a recording. Returns the attributes of the job's span."""

    def flush(run):
        [segment] = run.write(tmp_path)
        Flusher(Settings(endpoint=receiver.url), {}, Clock(), print, TIMEOUT_S).flush(segment)
        [job] = receiver.spans("ci.gpu.job")
        return job.attributes

    return flush


@pytest.mark.parametrize("owner", ["foreign", "unknown"])
def test_no_message_names_a_process_that_may_be_a_neighbours(flush, receiver, owner):
    run = Recording(wire=WIRE).samples([50] * 10, [50] + [52] * 9).began(0.1)
    run.holders(0, neighbour(50, owner)).holders(1, neighbour(50, owner), OWN).test("t", 0.5, 8, "failed")
    run.add(Failure(run.ns(7.5), "out_of_memory", "t", "100:1", requested_bytes=40 * GIB))
    run.holders(10, neighbour(50, owner), holder(555, 2)).reads(10, 52)
    job = flush(run.end(exit_status=1))
    assert "held by 1 process (50.0 GiB)" in job["ci.gpu.finding.dirty_start"]
    assert "50.0 GiB by a neighbour: 1 process" in job["ci.gpu.verdict.message"]
    if owner == "foreign":
        assert "with 1 process (50.0 GiB)" in job["ci.gpu.finding.foreign_process"]
    else:
        assert "held by 2 processes (52.0 GiB)" in job["ci.gpu.finding.memory_left_behind"]
    sent = str(receiver.spans())
    assert [word for word in ("secret-model", "mallory", "4242424") if word in sent] == []


def test_the_jobs_own_processes_are_named(flush):
    run = Recording(wire=WIRE).samples([50] * 3, [0, 2, 2]).began(0.1).holders(1, OWN).reads(3, 2)
    assert '"python" (pid 100' in flush(run.end())["ci.gpu.finding.memory_left_behind"]


def shared_host(own_from_s):
    run = Recording(2, narrowed_by=None, wire=WIRE).holders(0, neighbour(77), device=1)
    run.samples([{0: 0, 1: 100}] * own_from_s, {0: 0, 1: 77})
    run.samples([{0: 20, 1: 100}] * (40 - own_from_s), {0: 2, 1: 77})
    return run.phase(0, "fit").fault(39, device=1)


def test_a_neighbours_device_is_in_no_total_and_is_not_sent_once_it_is_known(flush, receiver):
    job = flush(shared_host(20).holders(20, OWN).test("t", 25, 35, "failed").end(exit_status=1))
    assert (job["gpu.device.count"], job["gpu.device.left_out_count"], job["gpu.fault.count"]) == (1, 1, 0)
    assert (job["gpu.memory.peak"], job["gpu.utilization.mean"]) == (2 * GIB, 10)
    assert (job["ci.gpu.verdict.cause"], "ci.gpu.findings" in job) == ("other", False)
    assert {span.attributes.get("gpu.memory.peak") for span in receiver.spans()} == {None, 2 * GIB}
    assert receiver.spans("ci.gpu.test")[0].attributes["gpu.utilization.mean"] == 20
    uuids = [event.attributes["gpu.uuid"] for event in receiver.events()]
    assert (uuids.count("GPU-0"), uuids.count("GPU-1") <= 20) == (40, True)
    assert receiver.events("ci.gpu.fault") == []


def test_no_total_is_sent_while_a_device_in_use_may_be_a_neighbours(flush, receiver):
    job = flush(shared_host(40).end())
    assert {"gpu.busy_ms", "ci.gpu.findings"}.isdisjoint(job)
    for span in receiver.spans():
        assert {"gpu.memory.peak", "gpu.utilization.mean"}.isdisjoint(span.attributes)
    assert [e.attributes["gpu.owner_is_unknown"] for e in receiver.events("ci.gpu.device")] == [True, True]
