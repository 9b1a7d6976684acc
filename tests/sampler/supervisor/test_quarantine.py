from ci_gpu.model.devices import Device
from ci_gpu.sampler.supervisor.probe_process import ProbeFailure
from ci_gpu.sampler.supervisor.quarantine import Backoff, Quarantine, QuarantineEntry

SOURCES = ("nvml", "nvidia-smi")
DEVICES = [Device(uuid, 0, "", "nvidia", "nvml") for uuid in "ab"]


def test_the_back_off_doubles_to_30_s_and_never_gives_up():
    backoff, pauses_s = Backoff(), []
    for _ in range(8):
        backoff.fail(0)
        pauses_s.append(backoff.due_ns / 1e9)
    assert pauses_s == [1, 2, 4, 8, 16, 30, 30, 30]


def test_a_device_is_set_aside_but_the_last_one_puts_the_blame_on_the_source():
    quarantine = Quarantine()
    assert quarantine.blame(ProbeFailure("timeout", "", "nvml", "a"), DEVICES, 0)
    assert (quarantine.device_keys(), quarantine.next_trial("nvml")) == (
        {"a"},
        (10**9, QuarantineEntry("nvml", "a")),
    )
    assert not quarantine.blame(ProbeFailure("timeout", "", "nvml", "b"), DEVICES, 0)
    assert quarantine.device_keys() == set()


def test_a_source_goes_last_after_two_failures_and_is_tried_again():
    quarantine, orders = Quarantine(), []
    for _ in range(2):
        quarantine.blame(ProbeFailure("crash", "", "nvml"), DEVICES, 0)
        orders.append(quarantine.order(SOURCES))
    assert orders == [SOURCES, SOURCES[::-1]]
    quarantine.release(quarantine.next_trial("nvidia-smi")[1])
    assert quarantine.order(SOURCES) == SOURCES


def test_a_source_that_hangs_at_its_start_goes_last_at_once():
    quarantine = Quarantine()
    quarantine.blame(ProbeFailure("timeout", "", "nvml"), (), 0)
    assert quarantine.order(SOURCES) == SOURCES[::-1]
