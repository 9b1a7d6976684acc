"""What real receivers refuse."""

import json
from itertools import dropwhile

import pytest

from tests.ci.jobs import BUILDKITE
from tests.support.receiver import Receiver
from tests.support.waiting import wait_for, wait_until_asleep

pytestmark = pytest.mark.usefixtures("lean")


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_doctor_sends_one_span_and_one_point_that_are_marked_as_tests(simulated, protocol):
    with Receiver(protocol) as receiver:
        receiver.always = lambda request: None if request.spans or request.points else 400
        simulated.run("doctor", "--endpoint", receiver.url, "--protocol", protocol, "--metrics", **BUILDKITE)
    [span], [point] = receiver.spans(), receiver.points()
    assert (span.name, span.attributes["ci.gpu.is_test"], point.attributes) == (
        "ci.gpu.doctor",
        True,
        {"ci.gpu.is_test": True},
    )
    assert span.attributes["buildkite.job.id"] == span.resource["buildkite.job.id"] == "job-1"


def has_one_batch(request):
    return sum(span.name == "ci.gpu.samples" for span in request.spans) == 1


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_batch_that_got_a_400_waits_for_a_flush(simulated, protocol):
    with Receiver(protocol) as receiver:
        simulated.env |= {"CI_GPU_ENDPOINT": receiver.url, "CI_GPU_PROTOCOL": protocol}
        # A sidecar that starts slowly sends several batches at once. They are refused until one comes alone.
        receiver.always = lambda _: None if any(map(has_one_batch, receiver.requests)) else 400
        sidecar = simulated.watch(CI_GPU_BATCH_INTERVAL=1)
        wait_for(lambda: len(receiver.requests) >= 4 and receiver.spans())  # long after a retry would be due
        wait_until_asleep(sidecar.pid)
        simulated.stop(sidecar)
        first, *later = dropwhile(lambda request: not has_one_batch(request), receiver.requests)
        refused = first.spans[0].span_id
        assert refused not in {span.span_id for request in later for span in request.spans}
        assert simulated.report()["delivery"]["unsent"] == 1
        simulated.run("flush")
        assert refused in {span.span_id for span in receiver.spans()}


def test_spans_count_as_sent_where_only_the_metrics_are_refused(simulated, receiver):
    receiver.always = lambda request: 404 if request.points else None
    done = simulated.run("run", "--metrics", "--endpoint", receiver.url, "--", "sleep", "0.3")
    delivery = simulated.report()["delivery"]
    assert [delivery[key] for key in ("sent", "unsent", "metrics_sent", "metrics_unsent")] == [1, 0, 0, 1]
    assert "1 batch sent, the metrics of 1 unsent" in done.stderr
    simulated.run("flush", "--endpoint", receiver.url, status=1)
    receiver.always = None
    assert "the metrics of 1 sent" in simulated.run("flush", "--endpoint", receiver.url).stdout
    assert json.loads(simulated.run("report", "--format", "json").stdout)["delivery"]["metrics_unsent"] == 0


def test_a_batch_without_metrics_is_not_counted_as_sent_before_the_others(simulated, receiver):
    receiver.always = 400
    options = ("--metrics", "--batch-interval", "0.05", "--endpoint", receiver.url)
    simulated.run("run", *options, "--", "sleep", "0.3")
    assert simulated.report()["delivery"]["metrics_sent"] == 0
    receiver.always = None
    simulated.run("flush", "--endpoint", receiver.url)
