"""Old recordings in the default place are removed, and unsent samples never in silence."""

import os
import threading
import time

import pytest

from ci_gpu.model.job import Job, WireOptions
from ci_gpu.model.records import Gap, RunStart
from ci_gpu.model.units import MIB
from ci_gpu.recording.writer import LiveSegment
from ci_gpu.sidecar.location import default_root
from ci_gpu.sidecar.prune import prune
from tests.support.waiting import wait_for


def leave(root, name, days, *, unsent=True, size_mib=0):
    segment = LiveSegment(os.path.join(root, name), pytest.fail)
    segment.append(RunStart(1, "ab" * 16, 1, Job(""), wire=WireOptions(exporting=unsent)))
    segment.append(Gap(1, 1, "starting"))
    segment.close()
    if size_mib:
        os.truncate(segment.path, size_mib * MIB)  # a hole, which takes no room
    written_s = time.time() - days * 86400
    os.utime(segment.path, (written_s, written_s))


def test_a_week_old_recording_goes_unless_it_has_unsent_batches(tmp_path):
    leave(tmp_path, "new", 6, unsent=False)
    leave(tmp_path, "old", 8, unsent=False)
    leave(tmp_path, "unsent", 400)
    prune(str(tmp_path), time.time(), pytest.fail, threading.Event())
    assert sorted(os.listdir(tmp_path)) == ["new", "unsent"]


def test_nothing_unsent_is_dropped_once_the_run_can_no_longer_say_so(tmp_path):
    leave(tmp_path, "large", 8, size_mib=1025)
    is_ending = threading.Event()
    prune(str(tmp_path), time.time(), lambda _: is_ending.set(), is_ending)
    assert is_ending.is_set()
    assert os.listdir(tmp_path) == ["large"]


def test_past_1_gib_the_oldest_unsent_ones_go_and_the_job_is_told(simulated):
    root = default_root(simulated.env)
    for name, days in (("this-week", 1), ("newer", 10), ("older", 20), ("oldest", 30)):
        leave(root, name, days, size_mib=500)
    sampler = simulated.watch()
    wait_for(lambda: "oldest" not in os.listdir(root))
    assert "dropping oldest, with 1 batch never sent" in simulated.stop(sampler).stderr
    assert sorted(os.listdir(root)) == ["newer", "older", "this-week"]
    assert "dropping oldest" in simulated.report()["warnings"][0]
