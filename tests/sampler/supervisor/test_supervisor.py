import errno
import os

from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.protocol import Opened, OwnershipHints, ProbePlan
from ci_gpu.sampler.supervisor import probe_supervisor as supervision
from ci_gpu.sampler.supervisor.probe_process import ProbeFailure
from ci_gpu.sampler.supervisor.probe_supervisor import ProbeSupervisor
from ci_gpu.system.clock import Clock
from tests.support.waiting import wait_for


def test_a_trial_that_cannot_start_leaves_the_working_probe_alone(program, monkeypatch):
    """As in a container that has reached its limit of processes."""
    clock = Clock()
    plan = ProbePlan("simulated", ("simulated",), "/", 1, (), False, OwnershipHints(), clock)
    supervisor = ProbeSupervisor(plan, program.env)
    supervisor.wanted = True
    [opened] = wait_for(lambda: supervisor.step(clock.wait(supervisor.descriptors(), 0), clock.now_ns()))
    assert isinstance(opened, Opened)
    supervisor.quarantine.blame(
        ProbeFailure("crash", "", "simulated", opened.devices[0].uuid), opened.devices, 0
    )

    def refuse(*_):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    monkeypatch.setattr(supervision, "ProbeProcess", refuse)
    now_ns = clock.now_ns()
    assert (supervisor.step([], now_ns), supervisor.is_open) == ([], True)
    assert min(supervisor.wake_times_ns(now_ns)) == now_ns + 2 * NS_PER_S
    supervisor.release(now_ns)
    wait_for(lambda: not supervisor.holds_driver(clock.now_ns()))
