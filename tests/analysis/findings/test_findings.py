"""Each finding fires, lets the nearest innocent case pass, and is silent when its data is missing."""

import pytest

from ci_gpu.analysis import findings
from ci_gpu.analysis.build_report import build_report
from ci_gpu.model.devices import Process
from ci_gpu.model.job import TimeLimit
from ci_gpu.model.records import Counters, Devices, Failure, Mark, OutsideMask
from ci_gpu.model.units import GIB, MIB, NS_PER_S
from ci_gpu.settings.declarations import Settings
from ci_gpu.settings.prices import Prices
from tests.support.recordings import Recording, gpu, holder, on

STRANGER = holder(7, 6, owner="foreign", name="train", user="intern")
KILLED = {"exit_status": 143}  # a stall in a job that succeeds is only a rest
SHORT_STALL = {"stall_after_ns": 5 * NS_PER_S}
LIMITED = [gpu(inventory={"power_limit_w": 700.0})]

AT_QUOTA = on("cc1plus", 2, cpu_quota_cores=2, cpu_throttled_percent=90)
LOADING = on("pt_data_worker", 4, loaders_busy_percent=100, loaders_blocked_percent=0)
FULL_HOST = {"memory_bytes": 61 * GIB, "memory_free_bytes": 2 * GIB}
WAITING_KERNEL = {"sm_activity": 9, "tensor_activity": 0, "dram_activity": 0, "link_bytes_per_s": 0}


def idle_then_busy(host, devices=1):
    run = Recording(devices).samples([0] * 60, host=host).samples([90] * 20, 8, host={})
    return run.phase(0, "build").phase(60, "test").end()


def hosted(utilization, host):
    return Recording().samples(utilization, 8, host=host).phase(0, "train").end()


def busy(memory_gib, devices=1, **figures):
    return Recording(devices).samples([50] * len(memory_gib), memory_gib, **figures)


def still(utilization=0, memory_gib=8, devices=1, **figures):
    return Recording(devices, **SHORT_STALL).samples([utilization] * 8, memory_gib, **figures)


def in_turn(*levels_gib):
    """A test for each level, at which it leaves the device. The first begins with 1 GiB."""
    run = busy([1, *(level for level in levels_gib for _ in range(2))])
    for at in range(len(levels_gib)):
        run.test(f"t{at}", 2 * at + 0.5, 2 * at + 1.5)
    return run.end()


def back_to_back(at_end_gib, next_at_start_gib, next_at_end_gib):
    """Test "t" begins with 1 GiB, and no reading falls between it and the next. A third fills the device."""
    run = busy([1]).reads(0.3, at_end_gib).reads(0.4, next_at_start_gib).reads(0.5, next_at_end_gib)
    run.reads(0.7, 78).test("large", 0.6, 0.8)
    return run.test("t", 0.1, 0.35).test("next", 0.36, 0.55).end()


def loading(memory_gib, *frameworks, **figures):
    """A job whose processes have these loaded."""
    return busy(memory_gib, host={"frameworks": frameworks}, **figures)


def packed(*needs_gib):
    """Tests side by side, which take their memory at once and keep it."""
    run = loading([0, sum(needs_gib), sum(needs_gib)], "jax")
    run.holders(0.9, *(holder(100 + at, need_gib) for at, need_gib in enumerate(needs_gib)))
    for at in range(len(needs_gib)):
        run.mark(0.5, "test_start", f"t{at}", process=f"{100 + at}:1", packing="beside")
        run.mark(2.5, "test_end", f"t{at}", process=f"{100 + at}:1", outcome="passed")
    return run.end()


# The recording, and words that the finding must have.
FIRES = {
    "fits_smaller": [
        (busy([1, 8, 2]).end(), 'highest reading of 8.0 GiB out of 80.0 GiB fits "H100 MIG 1g.10gb"'),
        (busy([1, 8, 2]).end(), "Memory was only sampled, so a briefer peak may be higher."),
        (busy([1, 15, 2]).end(), '"H100 MIG 1g.20gb"'),  # not 1g.18gb, which has 16 GiB
        (busy([1, 8], devices=[gpu(name="NVIDIA A100-SXM4-80GB")]).end(), '"A100 80GB MIG 1g.10gb"'),
        (busy([1, 29.4]).end(), '3g.40gb"'),  # with its headroom, just over the 32.25 GiB of a 1g.35gb
        (busy([1, 2]).test("t", 0.1, 0.2, framework_peak_bytes=30 * GIB).end(), "of 30.0 GiB out of"),
        (busy([6, 8]).holders(0, STRANGER).end(), "may include memory that was not the job's"),
        (
            busy([1, 8, 2], devices=2).end(),
            '"T4" (14.5 GiB usable) with at least 10% to spare: try the job on 2',
        ),
    ],
    "preallocated": [
        (loading([0, 14, 72, 73], "torch", "vllm").end(), "72.0 GiB, 90% of its memory"),
        (loading([0, 60, 60], "jax").end(), "by JAX and not the need: to see what fits, set XLA_PYTHON"),
        (loading([0, 78, 78], "tensorflow").end(), "TF_FORCE_GPU_ALLOW_GROWTH"),
    ],
    "unused_device": [
        (Recording(2).samples([{0: 9, 1: 0}] * 2).end(), "GPU 1 did no work"),
        (Recording().samples([0] * 3, 6).began(0.1).end(), "run it without a device"),
    ],
    "mostly_idle": [
        (
            Recording().samples([0] * 60 + [90] * 20).phase(0, "build").phase(60, "test").end(),
            'idle for 75% of the measured time, with a longest stretch of 1m00s in phase "build"',
        )
    ],
    "dirty_start": [
        (busy([6, 6]).began(0.1).end(), "6.0 GiB of GPU 0 was taken before the job began:"),
        (
            busy([6, 6]).holders(0, STRANGER).began(0.1).end(),
            'held by "train" (pid 7, user "intern", 6.0 GiB)',
        ),
    ],
    "foreign_process": [(busy([0, 6]).holders(1, STRANGER).end(), '"train" (pid 7')],
    "memory_left_behind": [
        (in_turn(5, 9, 13), "(12.0 GiB with 2 other tests), so memory grew test after test"),
        (
            back_to_back(9, 7, 5),
            'Test "t" ended holding 4.0 GiB that it did not start with, and "large" later',
        ),
        (
            busy([1, 9]).began(0.1).holders(2, holder(9, 4)).reads(2, 5).end(2),
            'ended with 4.0 GiB more in use on GPU 0 than it began with, held by "python" (pid 9',
        ),
    ],
    "near_oom": [
        (busy([1, 1]).reads(0.5, 78).test("t", 0.4, 0.6).end(), '78.0 GiB of its 80.0 GiB in test "t"'),
        (
            busy([78])
            .holders(0, holder(100, 78))
            .test("t", 0, 1)
            .test("bystander", 0, 1, pid=101)
            .reads(0.5, 79)
            .end(),
            'in test "t", so',
        ),
        (loading([0, 78, 78], "vllm").end(), "78.0 GiB"),  # preallocated too
        (busy([14], total_gib=15, memory_free_bytes=400 * MIB).end(), "14.0 GiB"),  # the driver has the rest
    ],
    "stall": [
        (still().test("t", 0).end(**KILLED), 'Test "t" stood still for 7.0s: nothing changed while GPU 0'),
        (still().phase(0, "fit").end(**KILLED), 'The job stood still in phase "fit" for 7.0s'),
    ],
    "throttled": [
        (busy([1] * 4, throttle_reasons=[("thermal",), ()] * 2).end(), "by heat for 2.0s of its 4.0s")
    ],
    "node_maintenance": [
        (busy([1, 1]).fault(0, "unknown", "a row", None, preexisting=True).end(), 'the job began ("a row")')
    ],
    "hardware_fault": [(busy([1, 1]).fault(1).end(), '"XID 79: the GPU fell off the bus"')],
    "low_coverage": [
        (busy([1]).gap(3).end(), "only 25% of the time (cause: timeout)"),
        (busy([1]).gap(3, "paused").end(), "pause for less of the job"),
        (busy([1] * 199).gap(51).end(), "only 79%"),  # never rounded up to the threshold
        (Recording().samples([None] * 3, None, status="unsupported_mig").end(), "unsupported_mig"),
    ],
}

INNOCENT = {
    "fits_smaller": [
        busy([30, 50, 66]).end(),
        busy([1, 8, 2]).end(exit_status=1),
        busy([1, 8, 2]),  # its sampler was killed
        busy([1, 8, 2]).test("t", 0.5, 1.5, "failed").end(exit_status=None),
        busy([0, 0]).end(),  # no memory was seen in use
        busy([0, 60, 60]).end(),  # a reservation, not a need
        busy([1, 8], devices=[gpu(vendor="ascend")]).end(),
    ],
    "preallocated": [
        loading([0, 20, 40, 60, 72, 72], "jax").end(),
        loading([0, 72, 3], "jax").end(),
        loading([0, 40, 40], "jax").end(),
        loading([0, 60, 60, 68], "jax").end(),
        loading([0, 60, 60], "torch").end(),
        loading([0, 72, 72], "tensorflow", "torch").end(),  # as for TensorBoard
    ],
    "unused_device": [
        Recording().samples([0] * 3, [0, 2, 0]).end(),
        Recording().samples([0] * 3, 6).end(),  # perhaps the job's, since its start was not seen
        Recording().samples([0] * 3, utilization_peak=[0, 60, 0]).end(),
        Recording().samples([0] * 3).reads(0.5, 2).end(),
    ],
    "mostly_idle": [Recording().samples([0, 90] * 40).end(), Recording().samples([0] * 50).end()],
    "dirty_start": [
        busy([0.1, 6]).began(0.1).end(),
        busy([3.2, 6], devices=[gpu(vendor="ascend")]).began(0.1).end(),
        busy([1, 6], devices=[gpu(inventory={"display_active": True})]).began(0.1).end(),
    ],
    "foreign_process": [
        busy([6]).holders(0, holder(9, 6)).end(),
        busy([6]).holders(0, Process(3, 4 * MIB, "Xorg", owner="foreign")).end(),
    ],
    "memory_left_behind": [
        busy([1, 9, 9, 1]).test("freed at its very end", 0.5, 2.5).end(),
        back_to_back(9, 6, 1),
        in_turn(5, 5, 5),
        in_turn(*[5, 1] * 6),  # each is freed by the next test
        busy([0, 0.5, 0.5]).test("made the context", 0.5, 1.5).end(),
        busy([1, 5, 5]).test("took it", 0.1, 0.2).test("found it taken", 0.5, 1.5).end(),
        busy([1, 5, 5]).test("a", 0.5, 1.5).test("b", 0.5, 1.5, pid=101).end(),
        busy([1, 7, 7]).holders(1, STRANGER, holder(100, None)).test("shared", 0.5, 1.5).end(),
        busy([1, 9]).began(0.1).reads(2, 1).end(2),
        busy([1, 9]).began(0.1).holders(2, STRANGER).reads(2, 7).end(2),
    ],
    "near_oom": [busy([0, 73]).end(), busy([2], total_gib=2, gtt_total_bytes=60 * GIB).end()],
    "stall": [
        still(100, devices=LIMITED, power_w=650).end(**KILLED),
        still(100, power_w=[300, 380] * 4).end(**KILLED),
        still(100, devices=LIMITED, power_w=120, throttle_reasons=("thermal",)).end(
            **KILLED
        ),  # slowed, not hung
        still(memory_gib=0).end(**KILLED),
        still(memory_gib=[8, 8, 8, 8, 9, 9, 9, 9]).end(**KILLED),
        still().reads(3.5, 9).end(**KILLED),
        still().test("t", 3, 4).end(**KILLED),
        still().began(0.1).end(**KILLED),  # the memory is the previous job's
        still().holders(0, STRANGER).end(**KILLED),
        Recording(2, **SHORT_STALL).samples([{0: 0, 1: n} for n in range(8)], 8).end(**KILLED),
    ],
    "throttled": [
        Recording().samples([0] * 4, throttle_reasons=("power",)).end(),
        busy([1] * 20, throttle_reasons=[("power",)] + [()] * 19).end(),
    ],
    "node_maintenance": [busy([1, 1]).fault(1, "unknown", "a row", None).end()],
    "hardware_fault": [busy([1, 1]).fault(1, "application", "XID 31", 31).end()],
    "low_coverage": [busy([1] * 9).gap(1).end(), Recording().samples([None] * 3, 2).end()],
}

MISSING = {
    "fits_smaller": [busy([None] * 3).end(), busy([1, 8]).gap(5).end(), busy([1, 8], total_gib=None).end()],
    "preallocated": [
        loading([0, 72, 72], "vllm", total_gib=None).end(),
        loading([0], "vllm").gap(2).samples([9, 9], 72).end(),
        busy([0, 72, 72]).end(),  # its processes were not seen
        loading([0, 72, 72]).end(),
    ],
    "unused_device": [
        Recording().samples([None] * 3).end(),
        Recording().samples([0] * 3, None).end(),
        Recording().samples([0] * 3).gap(3).end(),
    ],
    "mostly_idle": [Recording().samples([None] * 80).end(), Recording().samples([0] * 40).gap(60).end()],
    "dirty_start": [busy([6, 6]).end(), Recording().began(0.5).gap(1).samples([0], 6).end()],
    "foreign_process": [busy([6]).holders(0, Process(7, 6 * GIB)).end()],
    "memory_left_behind": [
        busy([1, 9]).test("nothing read after it", 0.5, 1.5).end(),
        busy([1, 7, 9]).test("a whole second passed unseen", 0.5, 1.5).test("next", 1.6, 2.5).end(),
        busy([1, 9]).began(0.1).end(),
    ],
    "near_oom": [busy([79], total_gib=None).end()],
    "stall": [
        still(None).end(**KILLED),
        still(100).end(**KILLED),
        still(100, devices=LIMITED, power_w=[120, 122] * 4).end(**KILLED),  # only stacks could tell
        still(memory_gib=None).end(**KILLED),
        Recording(**SHORT_STALL).samples([0] * 4, 8).gap(1).samples([0] * 4, 8).end(**KILLED),
    ],
    "throttled": [busy([1] * 4).end()],
    "node_maintenance": [Recording().samples([None] * 2).end()],
    "hardware_fault": [busy([1, 1]).fault(1, "unknown", "XID 999", 999).end()],
    "low_coverage": [Recording([]).end(5)],
}


FIRES |= {
    "cpu_throttled": [
        (
            hosted([10] * 20, AT_QUOTA),
            'quota of 2 cores for 20.0s, as in phase "train", and was throttled in 90%',
        ),
        (hosted([None] * 20, AT_QUOTA), "raise the quota"),
    ],
    "input_bound": [
        (hosted([0, 0, 90] * 7, LOADING), "data loaders were busy: give them more workers"),
        (hosted([20] * 20, LOADING), "GPU 0 worked in bursts, at 20% utilization, for 20.0s"),
        (
            hosted([20] * 20, LOADING | {"loaders_busy_percent": 10, "loaders_blocked_percent": 80}),
            "waited for disk",
        ),
    ],
    "host_near_oom": [
        (
            hosted([50] * 3, [{}, FULL_HOST, {}]),
            '61.0 GiB of the host\'s memory in phase "train", which left 2.0 GiB',
        ),
    ],
}
FIRES["mostly_idle"] += [
    (
        idle_then_busy(on("cicc", 7.9)),
        'work on the CPU (1m00s): idle for 1m00s in phase "build", while "cicc" used 7.9 cores. Move',
    ),
    (idle_then_busy(on("cicc", 1), devices=8), "(1m00s, 8m00s of GPU time)"),
    (idle_then_busy({}).test("t", 1, 58), 'in test "t" of phase "build", while the job used next to no CPU'),
    (
        idle_then_busy(on("pip", 0.1, network_received_bytes_per_s=5 * MIB)),
        'moved 5 MiB/s over the network ("pip"',
    ),
    (idle_then_busy(on("tar", 0.1, disk_read_bytes_per_s=90 * MIB)), "moved 90 MiB/s from or to disk"),
    (idle_then_busy({"misses_work": True}), "with no clear cause"),
    (  # most of the idle time is that of devices beside a busy one
        Recording(4)
        .samples([0] * 9, host=on("cc1", 1))
        .samples([{0: 90, 1: 0, 2: 0, 3: 0}] * 60, host={})
        .end(),
        "with no clear cause",
    ),
]
FIRES["stall"] += [
    (still(host={}).end(**KILLED), "at 0% utilization"),
    (still(100, host=on("python", 1), **WAITING_KERNEL).end(**KILLED), "at 100% utilization"),
    (still(100, power_w=500, devices=LIMITED, **WAITING_KERNEL).end(**KILLED), "at 100% utilization"),
    (
        Recording(**SHORT_STALL).samples([99.8, 100] * 4, 8, **WAITING_KERNEL).end(**KILLED),
        "at 100% utilization",
    ),
    (still(host=[{}, {}, {}, on("nvidia-smi", 0.4), {}, {}, {}, {}]).end(**KILLED), "nothing changed"),
]
INNOCENT["stall"] += [
    still(host=on("cicc", 7.9)).end(**KILLED),
    still(host=[{"memory_bytes": GIB + tick * 8 * MIB} for tick in range(8)]).end(**KILLED),
    still(host=on("python", 1)).end(**KILLED),  # as a compiler in the process would look
    still(host=on("curl", 0.02, network_received_bytes_per_s=MIB)).end(**KILLED),
    still(100, power_w=70, host=on("ptxas", 1)).end(**KILLED),  # the other ranks wait for one that compiles
    still(100, power_w=70, **WAITING_KERNEL | {"dram_activity": 12}).end(**KILLED),
    still(100, power_w=70, **WAITING_KERNEL | {"link_bytes_per_s": GIB}).end(**KILLED),
    still(100, power_w=70, **WAITING_KERNEL | {"sm_activity": [5, 9] * 4}).end(**KILLED),
    still(100, power_w=70, dram_activity=30).end(**KILLED),  # all that AMD gives
]
INNOCENT |= {
    "cpu_throttled": [
        hosted([95] * 20, AT_QUOTA),
        hosted([10] * 20, AT_QUOTA | {"cpu_cores": 0.9}),  # bursts alone
        hosted([10] * 20, AT_QUOTA | {"cpu_throttled_percent": 5}),
        hosted([10] * 100, [AT_QUOTA] * 8 + [{}] * 92),
    ],
    "input_bound": [
        hosted([90] * 20, LOADING),
        hosted([0] * 20, LOADING),  # a test of the loader
        hosted([90] + [0] * 30, LOADING),
        hosted([20] * 20, LOADING | {"loaders_busy_percent": 20}),
        hosted([20] * 20, [LOADING, {}] * 10),
        hosted([20] * 20, on("python", 4)),
    ],
    "host_near_oom": [
        hosted([50], {"memory_bytes": 50 * GIB, "memory_free_bytes": 12 * GIB}),
        hosted([50], FULL_HOST | {"memory_bytes": 4 * GIB}),  # a neighbour's
    ],
}
MISSING |= {
    "cpu_throttled": [busy([8] * 20).end(), hosted([10] * 20, AT_QUOTA | {"cpu_throttled_percent": None})],
    "input_bound": [busy([8] * 20).end(), hosted([None] * 20, LOADING)],
    "host_near_oom": [busy([8]).end(), hosted([50], FULL_HOST | {"memory_free_bytes": None})],
}


def skipping(run, outcome="skipped"):
    return run.test("on_cpu", 0.1, 2).test("on_gpu", 2.1, 2.2, outcome)


def untouched(devices=1, **options):
    whole_gpus = [gpu(index, mask_value=f"GPU-{index}") for index in range(devices)]
    return Recording(whole_gpus, **options).samples([0] * 3)


def strayed(run):
    return run.add(OutsideMask(run.ns(1), "GPU-5", 5, "pytest"))


def opened(memory_gib=(0, 0.5, 0.5, 0.5, 0.5), utilization=0, **end_fields):
    """A context is made as the tests are collected. One test passes, and one is skipped."""
    run = Recording().samples([utilization] * len(memory_gib), list(memory_gib)).holders(1, holder(100, 0.5))
    return run.test("on_cpu", 1.5, 3.5, **end_fields).test("on_gpu", 3.6, 3.7, "skipped")


def allocating_on(uuid, run, is_used=True):
    counters = Counters("torch", uuid, least_peak_bytes=4 * GIB * is_used, is_used=is_used)
    return run.test("t", 0.1, 0.2, counters=(counters,))


FIRES |= {
    "outside_mask": [
        (strayed(untouched()).end(), 'on GPU 5 in "pytest"'),
        (strayed(busy([8] * 3)).end(exit_status=1), "pass CUDA_VISIBLE_DEVICES on"),
        (allocating_on("5", untouched()).end(), "on GPU-5."),
    ],
    "gpu_tests_skipped": [
        (skipping(untouched()).end(), "skipped 1 test and never touched GPU 0"),
        (skipping(busy([6, 7, 6]).holders(0, STRANGER)).end(), "never touched GPU 0"),
        (opened(left_torch_idle=True).end(), "skipped 1 test and only opened GPU 0"),
    ],
}
INNOCENT |= {
    "outside_mask": [
        allocating_on("GPU-0", untouched()).end(),
        allocating_on("GPU-5", untouched(), is_used=False).end(),
        strayed(untouched(devices=6)).end(),  # another run has sampled it
    ],
    "gpu_tests_skipped": [
        skipping(busy([0, 4, 0])).end(),
        skipping(untouched(), "passed").end(),
        skipping(untouched(), "xfailed").end(),
        skipping(untouched()).end(exit_status=1),  # it may have broken off before its GPU tests
        skipping(Recording(2).samples([{0: 0, 1: 9}] * 3)).end(),
        skipping(allocating_on("GPU-0", untouched())).end(),  # between two readings
        skipping(strayed(untouched())).end(),
        opened(utilization=5, left_torch_idle=True).end(),
        opened((0, 0.5, 0.5, 0.5, 0.5, 9), left_torch_idle=True).end(),  # a script after the tests
        opened(counters=(Counters("torch", "GPU-0", least_peak_bytes=512, is_used=True),)).end(),
    ],
}
MISSING |= {
    "outside_mask": [
        allocating_on("", untouched(devices=2)).end(),
        allocating_on("GPU-5", untouched(narrowed_by="CI_GPU_DEVICES")).end(),
        allocating_on("5", Recording().samples([0] * 3)).end(),  # a split GPU, whose slice is not known
    ],
    "gpu_tests_skipped": [
        skipping(Recording().samples([None] * 3)).end(),
        skipping(untouched().gap(9)).end(),
        opened().end(),  # no counters tell a small test from a context
        skipping(busy([6, 7, 6]).holders(0, STRANGER, holder(8, 1, owner="unknown"))).end(),
    ],
}


def limited(used_before_s):
    """A job of 10 s, with a limit of 100 s."""
    return Recording(time_limit=TimeLimit(100 * NS_PER_S, used_before_s * NS_PER_S, "gitlab")).samples(
        [50] * 10
    )


FIRES["near_timeout"] = [(limited(76).end(), "took 1m26s, 86% of its time limit of 1m40s in GitLab")]
INNOCENT["near_timeout"] = [limited(75).end(), limited(80).end(exit_status=1)]
MISSING["near_timeout"] = [busy([8] * 99).end()]


def with_tests():
    return busy([8] * 3).mark(0.1, "tests_wanted")


FIRES["no_tests_seen"] = [
    (with_tests().end(), "pass_env"),
    (with_tests().end(exit_status=1), "If the job got as far as its tests"),
]
INNOCENT["no_tests_seen"] = [
    with_tests().test("t", 1, 2).end(),
    with_tests().test("t", 1, 1, "skipped").end(),
    with_tests().test("t", 1).end(exit_status=137),
    with_tests().mark(1, "cancelled").end(exit_status=143),
    with_tests().fault(2).end(exit_status=1),
    # A module could not be collected.
    with_tests().add(Failure(with_tests().ns(1), "unrecognized", "test_a.py", "100:1")).end(exit_status=2),
    busy([8] * 3).end(),
]
MISSING["no_tests_seen"] = [with_tests(), Recording(0).mark(0.1, "tests_wanted").end(1)]


def cases(table):
    listed = [(code, number, case) for code in findings.RULES for number, case in enumerate(table[code])]
    return [pytest.param(code, case, id=f"{code}-{number}") for code, number, case in listed]


@pytest.fixture
def load(tmp_path):
    return lambda run, **settings: build_report(run.write(tmp_path), Settings(**settings))


def messages(report, code):
    return [finding.message for finding in report.findings if finding.code == code]


@pytest.mark.parametrize(("code", "case"), cases(FIRES))
def test_it_fires(load, code, case):
    run, words = case
    (message,) = messages(load(run), code)
    assert words in message


@pytest.mark.parametrize(("code", "run"), cases(INNOCENT))
def test_it_lets_the_innocent_pass(load, code, run):
    assert messages(load(run), code) == []


@pytest.mark.parametrize(("code", "run"), cases(MISSING))
def test_it_is_silent_without_its_data(load, code, run):
    assert messages(load(run), code) == []


@pytest.mark.parametrize(
    ("spoil", "run", "advice", "warning"),
    [
        (
            skipping,
            lambda: untouched().samples([0] * 70),
            ["unused_device", "mostly_idle"],
            "gpu_tests_skipped",
        ),
        (strayed, lambda: untouched().samples([0] * 70), ["unused_device", "mostly_idle"], "outside_mask"),
        (strayed, lambda: busy([1, 8, 2]), ["fits_smaller"], "outside_mask"),
    ],
)
def test_work_that_missed_the_devices_brings_no_advice_to_give_them_up(tmp_path, spoil, run, advice, warning):
    def codes(recording, folder):
        (tmp_path / folder).mkdir()
        return [
            each.code for each in build_report(recording.end().write(tmp_path / folder), Settings()).findings
        ]

    assert codes(run(), "plain") == advice
    assert codes(spoil(run()), "spoilt") == [warning]


def test_the_users_own_sizes_replace_the_list(load):
    sizes = (("large", 40 * GIB), ("tight", 8 * GIB), ("small", 12 * GIB))
    report = load(busy([1, 8], devices=[gpu(vendor="amd")]).end(), sizes=sizes)
    assert '"small"' in messages(report, "fits_smaller")[0]


def test_the_cost_is_that_of_the_idle_device_time_alone(load):
    run = Recording(2, interval_s=900).samples([0, 0, 0, 0, 90]).gap(1).end()
    assert (
        "cost 5.00 at 2.5 per device-hour" in messages(load(run, prices=Prices(other=2.5)), "mostly_idle")[0]
    )


def test_the_reports_stall_setting_wins_over_the_recorded_one(load):
    assert messages(load(still().end(**KILLED), stall_after_s=20), "stall") == []


@pytest.mark.parametrize(
    ("run", "workers"),
    [
        (busy([0, 16, 4]).test("a", 0.5, 1.5).test("b", 1.6, 2.5), 4),
        (busy([0, 16]).test("a", 0.5, 1.5, framework_peak_bytes=30 * GIB), 2),
        (busy([0, 16]).test("a", 0.5, 1.5).test("b", 0.5, 1.5, pid=101), None),
        (busy([0, 72, 72]).test("a", 0.5, 2.5), None),
        (busy([0, 16]).test("a", 0.1, 0.2), None),
        (busy([50, 58]).began(0.1).holders(1, holder(100, 8)).test("a", 0.5, 1.5), 3),
        (busy([50, 58]).began(0.1).test("a", 0.5, 1.5), None),
    ],
    ids=[
        "by the heaviest",
        "by PyTorch's peak",
        "shares unknown",
        "preallocated",
        "no reading",
        "beside others' memory",
        "others' share unknown",
    ],
)
def test_xdist_workers(load, run, workers):
    assert load(run.end()).xdist_workers == workers


@pytest.mark.parametrize(("needs_gib", "codes"), [((40, 37), set()), ((76, 1), {"near_oom", "preallocated"})])
def test_a_card_that_packed_tests_fill_only_together_calls_for_no_advice(load, needs_gib, codes):
    assert {finding.code for finding in load(packed(*needs_gib)).findings} == codes


def run_by(runner, run):
    run._records = [each._replace(runner=runner) if type(each) is Mark else each for each in run.records]
    return run.end()


@pytest.mark.parametrize(
    ("runner", "workers"), [("pytest", 4), ("unittest", None), ("bazel", None), ("command", None)]
)
def test_only_pytest_gets_a_count_of_workers(load, runner, workers):
    assert load(run_by(runner, busy([0, 16]).test("a", 0.5, 1.5))).xdist_workers == workers


@pytest.mark.parametrize(("runner", "is_unwatched"), [("bazel", True), ("command", False)])
def test_bazels_tests_are_not_watched_outside_the_mask(load, runner, is_unwatched):
    run = busy([0, 16]).test("a", 0.5, 1.5)
    run._records = [
        each._replace(watches_mask=True) if type(each) is Devices else each for each in run.records
    ]
    assert load(run_by(runner, run)).has_unwatched_mask == is_unwatched


@pytest.mark.parametrize(("runner", "advice"), [("pytest", "'pytest -rs'"), ("unittest", "unittest's -v")])
def test_the_advice_on_skipped_tests_is_for_their_runner(load, runner, advice):
    [message] = messages(load(run_by(runner, skipping(untouched()))), "gpu_tests_skipped")
    assert advice in message


def test_a_packed_job_gets_no_count_of_workers(load):
    report = load(packed(40, 5))
    assert (report.xdist_workers, report.xdist_advice) == (None, None)
