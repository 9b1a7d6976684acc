"""Which devices packed workers use, and how many use each."""

import pytest

from ci_gpu.baseline.storage.file import read_baseline
from ci_gpu.packing.outside.history import expected_tests
from tests.packing.suite import company, events, pack, summary, write
from tests.packing.test_processes import BOTH
from tests.support.nvidia import GIB, MIB

EXCLUSIVE_PROCESS = 3  # NVML's number for that compute mode
SMALL_TESTS = "@pytest.mark.parametrize('n', range(4))\n@needs(2)\ndef test_it(n): use(1)"


def test_workers_have_rotated_masks_and_a_test_is_booked_on_the_devices_it_uses(program, nvidia):
    nvidia.set(context_bytes=520 * MIB)
    nvidia.add_gpus(3)
    write(
        program,
        """
        from tests.pytorch.job import be_seen

        @pytest.mark.parametrize("n", range(2))
        @needs(61)
        def test_first_device(n):
            with using(60):
                meet("both", 2)
                be_seen()

        @pytest.mark.parametrize("n", range(2))
        @pytest.mark.ci_gpu(need=["1GiB", "61 gib"])
        def test_second_device(n):
            with using(60, device=1):
                be_seen()
        """,
    )
    pack(program, "-n", "2", CUDA_VISIBLE_DEVICES="2,0")
    assert {each["mask"] for each in events(program, "both")} == {"2,0", "0,2"}
    assert not events(program, "refused")
    program.run("baseline", "add", "--strict", "baseline.json", program.recording)
    baseline = read_baseline(str(program.cwd / "baseline.json"))
    learned = expected_tests(baseline.shards(*baseline.history_keys()[0]))
    assert {
        name[17:]: [size > 50 * GIB for size in (*test.needs_bytes, 0)[:2]] for name, test in learned.items()
    } == {
        **{f"first_device[{n}]": [True, False] for n in range(2)},
        **{f"second_device[{n}]": [False, True] for n in range(2)},
    }


CHOICES = {
    "a device by its number": "DEVICE = NUMBER",
    "an entry of its mask": (
        "os.environ['CUDA_VISIBLE_DEVICES'] = os.environ['CUDA_VISIBLE_DEVICES'].split(',')[NUMBER]"
    ),
    "a mask of its own": "os.environ['CUDA_VISIBLE_DEVICES'] = str(NUMBER)",
}


@pytest.mark.parametrize("choice", CHOICES)
def test_a_suite_that_spreads_its_own_workers_keeps_its_spread_from_its_second_run(program, nvidia, choice):
    nvidia.set(context_bytes=520 * MIB)
    nvidia.add_gpus(2)
    source = f"""
        from tests.pytorch.job import be_seen
        NUMBER = int(os.environ["PYTEST_XDIST_WORKER"][2:])
        DEVICE = 0
        {CHOICES[choice]}

        @pytest.mark.parametrize("n", range(4))
        def test_it(n):
            with using(50, DEVICE):
                if "RUN" in os.environ:
                    meet(os.environ["RUN"], 2)  # two of them fit only on two devices
                be_seen()
        """
    write(program, source)
    options = {"flags": ("--pack", "--baseline", "baseline.json"), "CUDA_VISIBLE_DEVICES": "0,1"}
    pack(program, "-n2", **options)
    for run in ("second", "third"):
        program.run("baseline", "add", "--strict", "baseline.json", program.env["CI_GPU_DIR"])
        program.env["CI_GPU_DIR"] = str(program.folder / run)
        pack(program, "-n2", RUN=run, **options)
    assert not events(program, "refused")


@pytest.mark.parametrize("gpu_count", [1, 2])
def test_an_exclusive_device_gets_one_worker(program, nvidia, gpu_count):
    nvidia.set(context_bytes=520 * MIB)
    for gpu in nvidia.add_gpus(gpu_count):
        gpu.set(compute_mode=EXCLUSIVE_PROCESS)
    write(program, SMALL_TESTS)
    assert "4 passed" in pack(program, "-n3").stdout
    assert len({each["pid"] for each in events(program, "start")}) == gpu_count
    assert not events(program, "refused")


def test_plain_processes_have_an_exclusive_device_one_after_the_other(program, gpu):
    gpu.set(compute_mode=EXCLUSIVE_PROCESS)
    for name in "ab":
        write(program, SMALL_TESTS.replace("test_it", f"test_{name}"), f"test_{name}.py")
    pack(program, command=BOTH)
    assert not any(company(program).values())
    assert not events(program, "refused")


@pytest.mark.parametrize(
    ("mode", "hides_refusal", "words"),
    [
        (EXCLUSIVE_PROCESS, False, 'refused by GPU 0, whose compute mode "Exclusive_Process"'),
        (EXCLUSIVE_PROCESS, True, "is in the compute mode Exclusive_Process"),
        (0, True, None),
    ],
    ids=["refused", "refusal hidden", "shared"],
)
def test_without_packing_the_verdict_names_the_compute_mode(program, gpu, mode, hides_refusal, words):
    gpu.set(compute_mode=mode)
    source = f"""
        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            meet("both", 2)
            with contextlib.suppress(RuntimeError if {hides_refusal} else ()):
                use(1)
            assert n or not {hides_refusal}
        """
    write(program, source)
    told = summary(pack(program, "-n2", flags=["--tests"], status=1))
    assert words in told if words else "compute mode" not in told
