"""`--exit-on-node-fault`: how long a failed command waits for the sampler, and a node without a GPU."""

from ci_gpu.command import node_fault
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import Sample
from tests.support.recordings import JOB, Recording
from tests.support.waiting import TIMEOUT_S


class LiveSegment:
    """Each look finds one more tick, which ends with the host's sample."""

    looks = 0

    def last_records(self):
        self.looks += 1
        return [Sample(self.looks, ()), HostSample(self.looks, 1)]

    def is_being_written(self):
        return True


def test_the_hosts_samples_do_not_hide_the_ticks():
    segment = LiveSegment()
    node_fault.wait_for_faults(segment)
    assert segment.looks == 3


def test_a_node_without_a_gpu_is_retried_if_the_job_has_passed_on_one(program):
    Recording().samples([50] * 5, 4).end().write(program.cwd / "main")
    program.env["CI_GPU_JOB_NAME"] = JOB.name
    program.run("baseline", "add", "base.json", "main")
    job = ("--exit-on-node-fault", "75", "--", "python", "-c", "raise RuntimeError('Found no NVIDIA driver')")
    for flags, status in [(("--python-hook",), 1), (("--baseline", "base.json"), 75)]:
        process = program.start("run", *flags, *job)
        stderr = process.communicate(timeout=TIMEOUT_S)[1]
        assert process.returncode == status, stderr
        assert "found no GPU, and nor did ci-gpu" in " ".join(stderr.split())
