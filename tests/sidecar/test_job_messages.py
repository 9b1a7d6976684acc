"""The mailbox of a job's process wakes the sampler only now and then, so the sampler must look again."""

from types import SimpleNamespace

import pytest

from ci_gpu.recording import inbox
from ci_gpu.sampler.supervisor.sampler import Sampler
from ci_gpu.settings.declarations import Settings
from ci_gpu.sidecar.job_messages import JobMessages
from ci_gpu.sidecar.plan import plan_session
from ci_gpu.sidecar.recorder import Recorder
from ci_gpu.system.clock import Clock


class SteppedClock(Clock):
    """It jumps ahead when told to."""

    ahead_ns = 0

    def now_ns(self):
        return super().now_ns() + self.ahead_ns


@pytest.mark.parametrize("kind", ["test_start", "kept", "phase", "a kind from a later release"])
def test_a_message_of_any_kind_brings_one_more_read(tmp_path, kind):
    clock = SteppedClock()
    recorder = Recorder(plan_session(str(tmp_path), Settings(), {}, None), clock, pytest.fail)
    directory = SimpleNamespace(inbox=inbox.Inbox(str(tmp_path)))
    messages = JobMessages(
        Sampler([], {}, 0, recorder.add, pytest.fail, {}), recorder, directory, clock, None
    )
    messages.read()
    assert messages.next_read_ns is None

    before_ns = clock.now_ns()
    inbox.send(str(tmp_path), kind, name="a")
    messages.read()
    assert messages.next_read_ns >= before_ns + 50_000_000  # how long the mailbox may stay silent

    clock.ahead_ns = messages.next_read_ns - before_ns
    messages.read()
    assert messages.next_read_ns is None
    directory.inbox.close()
    recorder.segment.close()
