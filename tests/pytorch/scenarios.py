"""Whole jobs with a known truth: each test's need, the verdict, and all of the findings.

A size is in the units of `job.take`. A need is the truth without the context, with its basis.
"""

import random
from typing import NamedTuple

EXACT, BOUND, SAMPLED = "exact", "lower_bound", "sampled"
EITHER = (EXACT, BOUND)
NO_RESETS = ("--no-torch-peak",)
SMALLER = ("fits_smaller",)


class Verdict(NamedTuple):
    cause: str
    retry: bool = False
    tests: tuple = ()
    says: tuple = ()
    device: int | None = 0


class Scenario(NamedTuple):
    name: str
    source: str
    needs: dict = {}  # by test: (size, basis), or None if it must be unknown
    findings: tuple = ()
    owns: dict = {}  # by test: its own memory
    verdict: Verdict | None = None
    flags: tuple = ()  # for ci-gpu
    options: tuple = ()  # for pytest
    variables: dict = {}
    gpus: int = 1
    neighbour: float = 0  # what a process holds that was there before the job
    has_host_pids: bool = False
    driver: dict = {}  # for `Nvidia.set`
    names: dict = {}  # by finding, what it must name and what it must not

    @property
    def needs_simulation(self):
        return bool(self.gpus > 1 or self.has_host_pids or self.driver or "Nvidia" in self.source)


def suite(sizes, call="take"):
    return "".join(f"def test_{place}(): {call}({size})\n" for place, size in enumerate(sizes))


def needs_of(sizes, basis):
    return {f"test_{place}": (size, basis) for place, size in enumerate(sizes)}


def oom(test, *says, retry=False, device=0):
    return Verdict("out_of_memory", retry, (test,), says, device)


SIZES = [30, *[0.5, 1, 2, 4, 8] * 14]
SHUFFLED = random.Random(1).sample(SIZES, len(SIZES))
LAYERS = """
def test_large(): take(30)
def test_layers():
    for _ in range(10):
        a, b = take(1), take(2)
        del a, b
"""
TWO_WORKERS = """
@pytest.mark.xdist_group("a")
def test_a():
    x = take(10); tell("a"); wait("b"); be_seen(); tell("a seen"); wait("b seen")
@pytest.mark.xdist_group("a")
def test_a_later(): use(2)
@pytest.mark.xdist_group("b")
def test_b():
    x = take(20); tell("b"); wait("a"); be_seen(); tell("b seen"); wait("a seen")
@pytest.mark.xdist_group("b")
def test_b_later(): use(1)
"""
WORKERS = ("-n", "2", "--dist", "loadgroup")
WORKERS_NEEDS = {"test_a": 10, "test_a_later": 2, "test_b": 20, "test_b_later": 1}
RESETS = """
def test_resets():
    take(20); torch.cuda.reset_peak_memory_stats(); take(1)
def test_resets_in_the_cache():
    take(12); torch.cuda.reset_peak_memory_stats(); x = take(4)
    for _ in range(100): take(0.01)
def test_later(): take(2)
"""

HEALTHY = [
    Scenario("ordered", suite(SIZES), needs_of(SIZES, EXACT), SMALLER),
    Scenario(
        "shuffled", suite(SHUFFLED), needs_of(SHUFFLED, EXACT)
    ),  # its cache grows past the smaller cards
    Scenario("ever larger", suite([1, 2, 4, 8], "use"), needs_of([1, 2, 4, 8], EXACT), SMALLER),
    Scenario(
        "many blocks",
        LAYERS,
        {"test_large": (30, EXACT), "test_layers": (3, EXACT)},
        SMALLER,
        {"test_large": 30, "test_layers": 3},
    ),
    Scenario(
        "many blocks, and no resets",
        LAYERS,
        {"test_large": (30, EXACT), "test_layers": None},
        SMALLER,
        {"test_large": 30, "test_layers": None},
        flags=NO_RESETS,
    ),
    Scenario(
        "whatever others keep",
        """
        import functools, unittest
        imported = take(1)
        @functools.lru_cache
        def cached(): return take(6)
        @pytest.fixture(scope="class", params=[3, 5])
        def shared(request): scratch = take(9); return take(request.param)
        @pytest.fixture
        def inputs(): return take(0.5)

        def test_loads(): cached(); take(2)
        def test_reuses(): cached(); take(2)
        class TestAlone:
            def test_only_user(self, shared, inputs): take(2)
        class TestKeeps(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.model = take(4)
            def setUp(self): self.inputs = take(0.5)
            def test_in_a_class(self): take(2)
        def test_last(): take(2)
        """,
        {
            "test_loads": (9, EXACT),
            "test_reuses": (3, BOUND),
            "TestAlone::test_only_user[3]": (13, BOUND),
            "TestAlone::test_only_user[5]": (15, BOUND),
            "test_last": (3, BOUND),
        },
        SMALLER,
        {
            **dict.fromkeys(("test_loads", "test_reuses", "test_last"), 2),
            **dict.fromkeys(("TestAlone::test_only_user[3]", "TestAlone::test_only_user[5]"), 2.5),
            "TestKeeps::test_in_a_class": 2.5,
        },
    ),
    Scenario(
        "garbage of earlier tests is collected in mid-test",
        """
        import gc
        gc.disable()
        def litter(size): cycle = [take(size)]; cycle.append(cycle)
        def test_litters(): litter(8)
        def test_collects_first(): gc.collect(); take(2)
        @pytest.mark.xfail
        def test_fails(): local = take(6); assert not local.numel()
        def test_collects_midway(): x = take(1); gc.collect(); take(2)
        def test_litters_again(): litter(8)
        def test_collects_last(): take(3); gc.collect()
        """,
        findings=SMALLER,
        owns={
            "test_litters": 8,
            "test_litters_again": 8,
            "test_collects_first": 2,
            "test_fails": 6,
            "test_collects_midway": 3,
            "test_collects_last": 3,
        },
    ),
    Scenario(
        "garbage, and then a cached model",
        """
        import functools, gc
        def test_speck(): cycle = [take(4e-7)]; cycle.append(cycle)
        def test_collects(): gc.collect()
        @pytest.mark.parametrize("n", range(5))
        def test_rejects(n):
            local = take(0.5)
            with pytest.raises(ValueError) as caught: int("x")
        model = functools.cache(take)
        def test_loads(): model(4); take(1)
        """,
        findings=SMALLER,
        owns={"test_collects": 0, "test_rejects[0]": 0.5, "test_rejects[4]": 0.5, "test_loads": 1},
    ),
    Scenario(
        "a CUDA graph's pool",
        """
        def capture(size):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph): take(size)
            return graph
        @pytest.fixture(scope="class")
        def shared(): return capture(6)
        def test_beside_its_graph(): graph = capture(20); take(10)
        def test_after_its_graph(): capture(12); take(10)
        class TestShared:
            def test_first(self, shared): pass
            def test_second(self, shared): take(1)
        """,
        {
            "test_beside_its_graph": (30, EXACT),
            "test_after_its_graph": (12, EXACT),
            "TestShared::test_second": (7, EXACT),
        },
        SMALLER,
        {"test_beside_its_graph": 20, "test_after_its_graph": 12},
    ),
    Scenario(
        "expandable segments",
        suite([8, 2, 4], "use"),
        needs_of([8, 2, 4], EXACT),
        SMALLER,
        {"test_1": 2},
        variables={"PYTORCH_ALLOC_CONF": "expandable_segments:True"},
    ),
    Scenario(
        "caches that fill the device",
        suite([24, 26, 28, 1], "use"),
        needs_of([24, 26, 28, 1], EXACT),
    ),
    Scenario(
        "a test of three quarters of the device",
        suite([60, 1, 1], "use"),
        needs_of([60, 1, 1], EXACT),
    ),
    Scenario(
        "the cache is emptied after each test",
        "@pytest.fixture(autouse=True)\ndef empty():\n    yield\n    torch.cuda.empty_cache()\n"
        + suite([8, 2, 4], "use"),
        needs_of([8, 2, 4], EXACT),
        SMALLER,
    ),
    Scenario(
        "two workers",
        TWO_WORKERS,
        {name: (size, EXACT) for name, size in WORKERS_NEEDS.items()},
        options=WORKERS,
    ),
    Scenario(
        "several GPUs",
        """
        def test_first(): use(4, 0)
        def test_second(): use(12, 1)
        def test_both():
            a, b = take(6, 0), take(2, 1)
        """,
        {"test_first": (4, EXACT), "test_second": (12, EXACT), "test_both": (6, EXACT)},
        ("unused_device", "fits_smaller"),
        gpus=3,
        variables={"CUDA_VISIBLE_DEVICES": "2,0,1"},
    ),
    Scenario(
        "a shared fixture",
        """
        @pytest.fixture(scope="module")
        def model(): return take(10)
        def test_sets_it_up(model): use(2)
        def test_only_reads_it(model): pass
        def test_does_not_ask(): take(1)
        def test_tears_it_down(model): use(4)
        """,
        {
            "test_sets_it_up": (12, EXACT),
            "test_only_reads_it": (10, EXACT),
            "test_does_not_ask": (1, BOUND),
            "test_tears_it_down": (14, EXACT),
        },
        SMALLER,
    ),
    Scenario(
        "a server in a subprocess",
        """
        def test_server():
            with server(12): be_seen()
        def test_client_and_server():
            x = take(2)
            with server(6): be_seen()
        def test_later(): use(1)
        """,
        {"test_server": (12, SAMPLED), "test_client_and_server": (8, SAMPLED), "test_later": (1, EXACT)},
        SMALLER,
        {"test_client_and_server": 8.5},
    ),
    Scenario(
        "a server that is a shared fixture",
        """
        @pytest.fixture(scope="session")
        def engine():
            with server(12): yield
        def test_first(engine): be_seen()
        def test_second(engine): be_seen()
        """,
        {"test_first": (12, SAMPLED), "test_second": (12, SAMPLED)},
        SMALLER,
    ),
    Scenario(
        "a shared server that a test did not ask for",
        """
        @pytest.fixture(scope="session")
        def engine():
            with server(12): yield
        def test_first(engine): use(1); be_seen()
        def test_without(): use(2)
        def test_with(engine): use(2)
        """,
        {"test_without": (2, BOUND), "test_with": (14, SAMPLED)},
        SMALLER,
        {"test_first": 1, "test_without": 2, "test_with": 2},
    ),
    Scenario(
        "a server, and a driver that gives no process its size",
        """
        def test_alone(): use(1)
        def test_server():
            x = take(1)
            with server(20): be_seen()
        """,
        {"test_alone": (1, EXACT), "test_server": (21, SAMPLED)},
        SMALLER,
        driver={"process_memory": -1},
    ),
    Scenario(
        "a server on another GPU than a larger cache",
        """
        def test_large(): take(30)
        def test_server():
            with start_server(20 * UNIT_BYTES, env=os.environ | {"CUDA_VISIBLE_DEVICES": "1"}): be_seen()
        """,
        {"test_server": (20, SAMPLED)},
        SMALLER,
        gpus=2,
    ),
    Scenario(
        "a server, and a slow list of processes",
        """
        def test_before():
            from tests.support.nvidia import Nvidia
            Nvidia.attach().delay("*RunningProcesses*", 0.05); use(1); be_seen()
        def test_server():
            x = take(1)
            with server(20): be_seen()
        def test_later(): use(1)
        """,
        # The job may end before a list shows that the server has gone. The same need is then a lower bound.
        {"test_server": (21, SAMPLED), "test_later": (1, [EXACT, BOUND])},
        SMALLER,
    ),
    Scenario(
        "tests that reset the peak",
        RESETS,
        {"test_resets": (20, EXACT), "test_resets_in_the_cache": (12, EXACT), "test_later": (2, EXACT)},
        SMALLER,
    ),
    Scenario(
        "tests that reset the peak, when ci-gpu does not",
        RESETS,
        {"test_resets": (20, EXACT), "test_resets_in_the_cache": (12, EXACT), "test_later": None},
        SMALLER,
        flags=NO_RESETS,
    ),
    Scenario(
        "tests that reset the totals",
        """
        def test_large(): take(20)
        def test_resets(): torch.cuda.reset_accumulated_memory_stats(); take(4)
        def test_resets_again(): torch.cuda.reset_accumulated_memory_stats(); take(10)
        """,
        {"test_large": (20, EXACT), "test_resets": (4, EXACT), "test_resets_again": (10, EXACT)},
        SMALLER,
    ),
    Scenario(
        "a caught out-of-memory error",
        """
        def test_catches():
            kept_by_a_cycle = take(20)
            with pytest.raises(torch.OutOfMemoryError) as caught: take(90)
        def test_later(): use(1)
        """,
        {"test_catches": (20, EXACT), "test_later": (1, EITHER)},
        SMALLER,
    ),
    Scenario(
        "a workspace and a communicator",
        """
        kept = []
        def test_first():
            import ctypes
            kept.append(take(1 / 32))
            allocate = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2
            assert not allocate(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(3 * UNIT_BYTES))
            use(1)
        def test_later(): use(1)
        """,
        {"test_first": (4, EXACT), "test_later": (1, BOUND)},
        SMALLER,
    ),
    Scenario(
        "the host's pids in a container",
        suite([8, 2, 4], "use"),
        needs_of([8, 2, 4], EXACT),
        SMALLER,
        has_host_pids=True,
    ),
    Scenario(
        "the host's pids, and two workers",
        TWO_WORKERS,
        {name: (size, EITHER) for name, size in WORKERS_NEEDS.items()},
        options=WORKERS,
        has_host_pids=True,
    ),
    Scenario(
        "a driver that gives no process's size",
        suite([8, 2, 4], "use"),
        needs_of([8, 2, 4], EXACT),
        SMALLER,
        driver={"process_memory": -1},
    ),
    Scenario(
        "an allocator that counts nothing",
        suite([8, 2], "use"),
        needs_of([8, 2], SAMPLED),
        SMALLER,
        variables={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    ),
    Scenario(
        "no plugin is loaded by itself",
        suite([8, 2]),
        needs_of([8, 2], EXACT),
        SMALLER,
        options=("--disable-plugin-autoload",),
    ),
    Scenario(
        "a server that is left running, and is in nobody's way",
        """
        kept = []
        def test_before(): use(2)
        def test_leaves_it(): kept.append(start_server(4 * UNIT_BYTES)); be_seen()
        def test_later(): be_seen()
        import atexit; atexit.register(lambda: kept[0].communicate())
        """,
        findings=SMALLER,
    ),
    Scenario(
        "a rerun that passes",
        """
        sizes = [90, 2]
        def test_flaky(): take(sizes.pop(0))
        """,
        {"test_flaky": (2, EXACT)},
        options=("--reruns", "1"),
    ),
]

SICK = [
    Scenario(
        "a neighbour",
        suite([8, 2], "use"),
        needs_of([8, 2], EXACT),
        ("dirty_start", "foreign_process", "fits_smaller"),
        neighbour=10,
    ),
    Scenario(
        "a neighbour, and the host's pids",
        suite([8, 2], "use"),
        needs_of([8, 2], EXACT),
        ("dirty_start", "fits_smaller"),
        neighbour=9,
        has_host_pids=True,
    ),
    Scenario(
        "a leak",
        """
        kept = []
        def test_large(): take(20)
        @pytest.mark.parametrize("n", range(6))
        def test_leaks(n): kept.append(take(2))
        def test_later(): take(1)
        def test_large_garbage(): cycle = [take(12)]; cycle.append(cycle)
        """,
        {"test_leaks[0]": (2, EXACT), "test_later": (1, BOUND)},
        ("memory_left_behind", "fits_smaller"),
        names={"memory_left_behind": ("test_leaks", "test_large")},
    ),
    Scenario(
        "a short test nearly fills one GPU of two",
        """
        @pytest.mark.xdist_group("a")
        def test_elsewhere(): x = take(10, 0); tell("a"); be_seen(); wait("b")
        @pytest.mark.xdist_group("b")
        def test_tight(): wait("a"); take(77, 1); tell("b")
        """,
        {"test_tight": (77, EXACT)},
        ("near_oom",),
        options=WORKERS,
        gpus=2,
        names={"near_oom": ("test_tight", "test_elsewhere")},
    ),
    Scenario(
        "a test needs too much",
        """
        def test_small(): use(1, 0)
        def test_huge(): x = take(20, 1); take(70, 1)
        def test_later(): take(1)
        """,
        verdict=oom(
            "test_huge", "asking for 70.0 GiB", "20.0 GiB by the test itself", "needs more", device=1
        ),
        gpus=2,
    ),
    Scenario(
        "its first allocation is too much, every time",
        "def test_huge(): take(90)",
        verdict=oom("test_huge", "needs more"),
        options=("--reruns", "1"),
    ),
    Scenario(
        "an earlier test held the memory",
        """
        kept = []
        def test_leaks(): kept.append(take(50))
        def test_victim(): take(40)
        """,
        findings=("memory_left_behind",),
        verdict=oom("test_victim", "earlier test", "test_leaks", "would have fit"),
    ),
    Scenario(
        "another worker held the memory",
        """
        @pytest.mark.xdist_group("a")
        def test_holder(): x = take(50); be_seen(); tell("a"); wait("b")
        @pytest.mark.xdist_group("b")
        def test_victim(request): request.addfinalizer(lambda: tell("b")); wait("a"); take(40)
        """,
        verdict=oom("test_victim", "another worker", "test_holder", "fewer workers"),
        options=WORKERS,
    ),
    Scenario(
        "a neighbour held the memory",
        "def test_victim(): take(40)",
        findings=("dirty_start", "foreign_process"),
        verdict=oom("test_victim", "a neighbour", "another node", retry=True),
        neighbour=50,
    ),
    Scenario(
        "a neighbour is there, but the test needs too much anyway",
        "def test_huge(): take(90)",
        findings=("dirty_start", "foreign_process"),
        verdict=oom("test_huge", "needs more"),
        neighbour=10,
    ),
    Scenario(
        "a fragmented cache",
        """
        def test_fragments():
            take(50)
            hole, pin = take(24), take(2)
            del hole
            take(45)
        """,
        verdict=oom("test_fragments", "cache", "expandable_segments"),
    ),
    Scenario(
        "garbage of an earlier test holds the memory",
        """
        import gc
        def test_cycle():
            cycle = [take(50)]; cycle.append(cycle); gc.disable()
        def test_victim():
            try: take(50)
            finally: gc.collect()
        """,
        {"test_victim": (50, BOUND)},
        verdict=oom("test_victim", "earlier test", "test_cycle"),
    ),
    Scenario(
        "a test and the server that it asks for need too much",
        """
        @pytest.fixture(scope="module")
        def engine():
            with server(50): yield
        def test_first(engine): use(1); be_seen()
        def test_greedy(engine): take(40)
        """,
        verdict=oom("test_greedy", "its own subprocesses", "needs more than this GPU has"),
    ),
    Scenario(
        "a handler of an out-of-memory error makes a mistake",
        """
        def test_falls_back():
            try: take(90)
            except torch.OutOfMemoryError: {}["smaller"]
        """,
        verdict=Verdict("other", tests=("test_falls_back",), device=None),
    ),
    Scenario(
        "the host's memory",
        "def test_host(): torch.empty(2**50, dtype=torch.uint8)",
        verdict=Verdict("host_out_of_memory", tests=("test_host",), says=("RAM",), device=None),
    ),
    Scenario(
        "the node fails",
        """
        def test_before(): take(1)
        def test_victim():
            from tests.support.nvidia import Nvidia
            x = take(2); Nvidia.attach().gpus[0].raise_xid(48)
            raise RuntimeError("CUDA error: unspecified launch failure")
        """,
        findings=("hardware_fault",),
        verdict=Verdict("node_fault", True, ("test_victim",), ("XID 48",)),
    ),
    Scenario(
        "a test hangs",
        """
        def test_before(): take(1)
        def test_hangs():
            x = take(2)
            # It must wait in one call, since a job whose stacks move or that starts programs is at work.
            os.mkfifo(os.environ["TEST_FOLDER"] + "/stalled")
            open(os.environ["TEST_FOLDER"] + "/stalled").close()
            pytest.fail("Timeout")
        """,
        findings=("stall",),
        verdict=Verdict("stall", tests=("test_hangs",), says=("hung",)),
        flags=("--stall-after", "3s", "--on-stall", ': >"$TEST_FOLDER/stalled"'),
    ),
    Scenario(
        "an assertion fails after a caught out-of-memory error",
        """
        def test_catches():
            with pytest.raises(torch.OutOfMemoryError): take(90)
        def test_wrong():
            x = take(8)
            assert "CUDA out of memory. Tried to allocate" in "the log"
        def test_later(): take(1)
        """,
        {"test_wrong": (8, EXACT)},
        verdict=Verdict("other", tests=("test_wrong",), says=("Nothing that was measured",), device=None),
    ),
]
