"""A failed command waits for the sampler's next ticks, and no longer."""

from ci_gpu.command import node_fault
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import Sample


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
