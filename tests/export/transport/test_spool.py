"""vLLM's spool."""

import json

import pytest

from ci_gpu.model.job import Delivery, TraceParent
from tests.support.waiting import wait_for

KEYS = {
    "trace_id",
    "span_id",
    "parent_span_id",
    "name",
    "start_ns",
    "end_ns",
    "attributes",
    "status_code",
    "events",
}


def spooled(folder):
    return [
        json.loads(line)
        for path in sorted(folder.glob("spans-*.jsonl"))
        for line in path.read_text().splitlines()
    ]


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


def test_lines_have_exactly_their_keys_and_types(make_rig, spool):
    parent = TraceParent("a" * 32, "b" * 16, "CI_INFRA_TRACE_ID")
    rig = make_rig({"CI_INFRA_OTEL_SPOOL_DIR": str(spool)}, parent=parent)
    rig.mark("phase", "line\u2028break\n")
    rig.sample(35)
    rig.gap()
    rig.finish()
    spans = spooled(spool)
    assert [span["name"][7:] for span in spans] == ["samples", "samples", "phase", "job"]
    for span in spans:
        assert set(span) == KEYS
        assert (span["trace_id"], span["parent_span_id"], span["status_code"]) == ("a" * 32, "b" * 16, 1)
        for event in span["events"]:
            assert set(event) == {"time_ns", "name", "attributes"}
            assert span["start_ns"] <= event["time_ns"] <= span["end_ns"]
        assert {type(v) for part in (span, *span["events"]) for v in part["attributes"].values()} <= {
            str,
            int,
            bool,
        }
    assert len(list(spool.iterdir())) == 2
    assert rig.on_disk() == Delivery(sent=2)


def test_a_spool_that_cannot_be_written_loses_nothing(make_rig, spool):
    spool.write_text("in the way")
    rig = make_rig({"CI_INFRA_OTEL_SPOOL_DIR": str(spool)})
    rig.sample(30)
    wait_for(lambda: rig.warnings)
    spool.unlink()
    rig.finish()
    assert "cannot write the spool" in rig.warnings[0]
    assert [len(span["events"]) for span in spooled(spool)] == [60, 2]


@pytest.mark.parametrize(("same_receiver", "left"), [(True, 2), (False, 3)])
def test_only_what_their_own_receiver_took_leaves_the_spool(receiver, rig_for, spool, same_receiver, left):
    theirs = receiver.url + "/v1/traces" if same_receiver else "https://ci.example/v1/traces"
    receiver.play(200)
    receiver.always = "silent"
    rig = rig_for(receiver, {"CI_INFRA_OTEL_SPOOL_DIR": str(spool), "CI_INFRA_OTEL_ENDPOINT": theirs})
    rig.sample(30)
    wait_for(lambda: rig.on_disk().sent)
    rig.sample(3)
    rig.finish(timeout_s=0.3)
    wait_for(lambda: len(receiver.requests) == 2)
    assert len(spooled(spool)) == left
