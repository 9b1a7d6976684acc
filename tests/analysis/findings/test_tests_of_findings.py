"""A finding lists, as data, the tests that it is about."""

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.settings.declarations import Settings
from tests.analysis.findings.test_findings import AT_QUOTA, FULL_HOST, LOADING, in_turn
from tests.support.recordings import Recording, on

ODD_ID = 'test_say["a b"]'  # no sentence has this id as it is


def around_one_test(utilization, memory_gib=8, host=None):
    run = Recording().samples(utilization, memory_gib, host=host)
    return run.test(ODD_ID, 0, len(utilization) - 0.5)


CASES = {
    "hardware_fault": (around_one_test([50] * 5).fault(2).end(), (ODD_ID,)),
    "near_oom": (around_one_test([50] * 5, [8, 8, 79, 8, 8]).end(), (ODD_ID,)),
    "host_near_oom": (around_one_test([50] * 5, host=[{}, FULL_HOST, {}, {}, {}]).end(), (ODD_ID,)),
    "cpu_throttled": (around_one_test([10] * 30, host=AT_QUOTA).end(), (ODD_ID,)),
    "input_bound": (around_one_test([0, 60] * 15, host=LOADING).end(), (ODD_ID,)),
    "mostly_idle": (around_one_test([0] * 70, host=on("cicc", 8)).end(), (ODD_ID,)),
    "memory_left_behind": (in_turn(3, 5, 7), ("t0", "t1", "t2")),
    "gpu_tests_skipped": (Recording().samples([0] * 9).test("t", 1, 1.1, "skipped").end(), ("t",)),
    "fits_smaller": (around_one_test([50] * 30).end(), ()),
}


@pytest.mark.parametrize("code", CASES)
def test_a_finding_has_its_tests(tmp_path, code):
    run, tests = CASES[code]
    findings = build_report(run.write(tmp_path), Settings()).findings
    assert [finding.tests for finding in findings if finding.code == code] == [tests]
