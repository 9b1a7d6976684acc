import pytest

from ci_gpu.model.devices import Health
from ci_gpu.model.metrics import Reading
from ci_gpu.sampler.supervisor.faults import FaultDetector


@pytest.mark.parametrize(
    "state",
    [
        {"uncorrected_errors": 1},
        {"corrected_errors": 1},
        {"remap_pending": True},
        {"remap_failed": True},
        {"recovery_action": "reset"},
        {"recovery_action": "drain_and_reset"},
        {"alarm": "critical"},
        {"is_lost": True},
    ],
    ids=str,
)
def test_a_standing_fault_is_told_once(state):
    detector = FaultDetector()
    turns = [Health("a", 0, 0, False, False, "none"), *[Health("a", **state), Health("a")] * 3]
    assert len([fault for turn in turns for fault in detector.in_health(turn) if detector.note(fault)]) == 1


def test_a_lost_device_is_told_again_only_after_it_has_come_back():
    detector, lost = FaultDetector(), Reading("a", status="lost")
    turns = [lost, lost, Reading("a", 5), lost, lost]
    told = [any(map(detector.note, detector.in_readings([reading], 0))) for reading in turns]
    assert told == [True, False, False, True, False]


@pytest.mark.parametrize(
    ("seconds", "faults_at_s"),
    [
        pytest.param("+" + "-" * 30, [11], id="ten seconds of errors are one fault"),
        pytest.param(("+" + "-" * 10) * 3, [], id="shorter silences do not add up"),
        pytest.param("-" * 30, [], id="it never answered"),
        pytest.param(("+" + "-" * 11) * 2, [11, 23], id="it came back in between"),
    ],
)
def test_a_device_that_gives_errors_for_ten_seconds_is_unresponsive(seconds, faults_at_s):
    """There is a reading each second: + has figures, and - is an error."""
    readings = {"+": Reading("a", 5), "-": Reading("a", status="error")}
    detector = FaultDetector()
    found = [detector.in_readings([readings[sign]], second * 10**9) for second, sign in enumerate(seconds)]
    assert [second for second, faults in enumerate(found) for _ in faults] == faults_at_s
