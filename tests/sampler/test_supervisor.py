import errno
import os

from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.protocol import JobSigns, Opened, ProbePlan
from ci_gpu.sampler.supervisor import keeper as supervision
from ci_gpu.sampler.supervisor.keeper import Supervisor
from ci_gpu.sampler.supervisor.probe_process import Failure
from ci_gpu.system.clock import Clock
from tests.support.program import wait_for


def test_a_trial_that_cannot_start_leaves_the_working_probe_alone(program, monkeypatch):
    """As in a container that has reached its limit of processes."""
    clock = Clock()
    plan = ProbePlan("simulated", ("simulated",), "/", 1, (), False, JobSigns(), clock)
    supervisor = Supervisor(plan, program.env)
    supervisor.wanted = True
    [opened] = wait_for(lambda: supervisor.step(clock.wait(supervisor.descriptors(), 0), clock.now_ns()))
    assert isinstance(opened, Opened)
    supervisor.quarantine.blame(Failure("crash", "", "simulated", opened.devices[0].uuid), opened.devices, 0)

    def refuse(*_):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    monkeypatch.setattr(supervision, "ProbeProcess", refuse)
    now_ns = clock.now_ns()
    assert (supervisor.step([], now_ns), supervisor.is_open) == ([], True)
    assert min(supervisor.wake_times_ns(now_ns)) == now_ns + 2 * NS_PER_S
    supervisor.release(now_ns)
    wait_for(lambda: not supervisor.holds_driver(clock.now_ns()))
