"""What the meter derives from the job's CPU use is unknown when that is."""

import pytest

from ci_gpu.host.meter import blocked_percent, busiest_process
from ci_gpu.host.tree import TreeUsage
from ci_gpu.model.units import NS_PER_MS, NS_PER_S


@pytest.mark.parametrize(("cores", "percent"), [(0, 100), (0.25, 75), (3, 0), (None, None)])
def test_a_blocked_process_stands_for_the_time_off_the_cpu(cores, percent):
    assert blocked_percent(cores) == percent


@pytest.mark.parametrize(
    ("job_cores", "busiest"), [(0.6, ("cc1", 0.5)), (30, (None, None)), (None, (None, None))]
)
def test_a_process_is_named_only_for_a_share_of_known_work(job_cores, busiest):
    usage = TreeUsage()
    usage.add_cpu("make", 100 * NS_PER_MS)
    usage.add_cpu("cc1", 500 * NS_PER_MS)
    assert busiest_process(usage, job_cores, NS_PER_S) == busiest
