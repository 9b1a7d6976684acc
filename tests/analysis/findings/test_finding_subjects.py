"""A finding names the right device and test, and a stall takes every device and its power into account."""

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Sample
from ci_gpu.model.units import GIB, NS_PER_S
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import Recording, gpu, holder


@pytest.fixture
def find(tmp_path):
    def find(code, run):
        report = build_report(
            run.end(exit_status=143 if code == "stall" else 0).write(tmp_path), Settings(stall_after_s=10)
        )
        return next((finding for finding in report.findings if finding.code == code), None)

    return find


def test_dirty_start_names_the_fullest_device_and_its_largest_process_first(find):
    run = Recording(2).samples([0] * 2, {0: 2, 1: 9}).began(0.5)
    finding = find("dirty_start", run.holders(0, holder(5, 1), holder(6, 8), device=1))
    assert finding.uuids == ("GPU-1", "GPU-0")
    assert finding.message.startswith("9.0 GiB of GPU 1 ")
    assert "(likewise GPU 0)" in finding.message
    assert finding.message.index("pid 6") < finding.message.index("pid 5")


def test_throttled_names_the_device_that_was_slowed_longest(find):
    reasons = {0: [("power",)] * 3 + [()] * 3, 1: ("thermal",)}
    finding = find("throttled", Recording(2).samples([90] * 6, 1, throttle_reasons=reasons))
    assert finding.uuids == ("GPU-1", "GPU-0")


def test_a_fault_names_the_test_on_its_own_device_first(find):
    run = Recording(2).samples([50] * 5, {0: 9, 1: 2}).fault(2.5, device=1)
    run.holders(0, holder(100, 9)).holders(0, holder(200, 2), device=1)
    run.test("large", 0.5, 4.5).test("small", 0.6, 4.5, pid=200)
    assert 'noticed in tests "small" and "large"' in find("hardware_fault", run).message


def test_a_slow_start_and_a_pause_do_not_send_the_user_to_the_doctor(find):
    run = Recording().gap(1, "starting").samples([50] * 2).gap(20, "paused")
    assert find("low_coverage", run).message.endswith("pause for less of the job.")


def test_a_device_that_was_never_read_is_said_to_be_read_for_none_of_the_time(find):
    assert "only 0% of the time" in find("low_coverage", Recording().gap(9)).message


def test_a_stall_is_seen_on_the_first_of_two_vendors(find):
    run = Recording([gpu(0), gpu(1, vendor="amd")]).samples([0] * 20, {0: 9, 1: 0})
    assert find("stall", run).uuids == ("GPU-0",)


def test_there_is_no_stall_while_another_vendors_device_goes_unread(find):
    run = Recording([gpu(0), gpu(1, vendor="amd")])
    run.add(*(Sample(run.ns(tick), (Reading("GPU-1", 0, 9 * GIB, 80 * GIB),)) for tick in range(20)))
    run.now_s = 20
    assert find("stall", run) is None


def test_a_peak_that_equals_the_used_memory_is_no_change(find):
    assert find("stall", Recording().samples([0] * 20, 9, memory_peak_bytes=9 * GIB)).uuids == ("GPU-0",)


def test_full_load_is_no_stall_on_a_card_that_gives_its_power_as_zero(find):
    assert find("stall", Recording().samples([100] * 20, 9, power_w=0)) is None


def test_a_stall_is_seen_at_a_long_interval(find):
    assert find("stall", Recording(interval_s=5).samples([0] * 5, 9)).uuids == ("GPU-0",)


def test_throttled_shows_the_time_from_the_first_slowed_reading_to_the_last(find):
    reasons = [()] * 3 + [("power",), (), ("thermal",)] + [()] * 2
    run = Recording(start_s=50).samples([90] * 8, 1, throttle_reasons=reasons)
    assert find("throttled", run).when == (3 * NS_PER_S, 6 * NS_PER_S)


@pytest.mark.parametrize(("leaves_s", "end_s"), [(6, 6), (None, 9)], ids=["leaves", "stays"])
def test_foreign_process_shows_the_neighbours_stay(find, leaves_s, end_s):
    own = holder(100, 4)
    run = Recording(start_s=50).samples([90] * 9, 9).holders(0, own)
    run.holders(2, own, holder(7, 5, owner="foreign"))
    if leaves_s:
        run.holders(leaves_s, own).holders(leaves_s + 1)
    assert find("foreign_process", run).when == (2 * NS_PER_S, end_s * NS_PER_S)
