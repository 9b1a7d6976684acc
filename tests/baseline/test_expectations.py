"""What a baseline says of each test's next run."""

import pytest

from ci_gpu.baseline.expectations import expectations
from ci_gpu.baseline.storage.file import read_baseline
from ci_gpu.model.units import GIB
from tests.baseline.runs import needs, run
from tests.support.program import ROOT


@pytest.fixture
def shards_of(call, save, tmp_path_factory):
    def through_a_file(*reports):
        path = tmp_path_factory.mktemp("kept") / "baseline.json"
        call("baseline", "add", path, *map(save, reports))
        baseline = read_baseline(str(path))
        return baseline.shards(*baseline.history_keys()[0])

    return through_a_file


def held(own_gib, held_gib, name="a", **keys):
    return needs(name, own_gib + 1, memory_own_bytes=own_gib * GIB, memory_held_bytes=held_gib * GIB, **keys)


@pytest.mark.parametrize(
    ("tests", "held_gib", "basis"),
    [
        ([held(2, 30), held(2, 20)], 30, "used_cache"),
        ([held(2, 30), held(2, 4, packing="beside"), held(2, 30)], 4, "emptied_cache"),
        ([held(2, 4, packing="beside"), held(8, 30)], 30, "used_cache"),
        ([needs("a", 50), held(2, 30)], 30, "used_cache"),
        ([needs("a", 3)], 3, "live"),
    ],
)
def test_enough_is_what_was_held_and_from_an_emptied_cache_while_that_holds(
    shards_of, tests, held_gib, basis
):
    expected = expectations(shards_of(*map(run, tests)))["a"]
    assert (expected.held_bytes, expected.held_basis) == ((held_gib * GIB,), basis)


@pytest.mark.parametrize(
    ("bases", "uses_gpu"),
    [(["exact", "exact"], False), (["sampled"], False), (["lower_bound", "exact"], None)],
)
def test_only_a_test_that_never_met_a_live_tensor_is_free_of_the_gpu(shards_of, bases, uses_gpu):
    shards = shards_of(*(run(needs("a", 0, basis=basis)) for basis in bases))
    assert expectations(shards)["a"].uses_gpu is uses_gpu


def test_ids_with_addresses_have_one_history_with_the_largest_figures(shards_of):
    small = held(1, 2, "a[<C at 0x7f0000000010>]", memory_kept_bytes=GIB)
    large = held(5, 7, "a[<C at 0x7f0000000020>]")
    [(key, expected)] = expectations(shards_of(run(small, large))).items()
    assert key == "a[<C at 0x...>]"
    assert expected[:7] == ((7 * GIB,), "used_cache", 6 * GIB, 5 * GIB, GIB, True, True)
    assert (expected.duration_s, expected.is_timed_in_a_row) == (5, False)


def test_shared_fixtures_are_kept_for_each_worker(shards_of):
    fixtures = [{"id": "a model", "worker": worker, "memory_kept_bytes": GIB} for worker in (0, 1)]
    [shard] = shards_of(run(held(1, 2), fixtures=fixtures))
    kept = [(name, each.worker, each.memory_kept_bytes) for name, each in shard.fixtures]
    assert kept == [("a model", 0, GIB), ("a model", 1, GIB)]


def test_a_baseline_of_format_1_gives_its_upper_bound_and_its_least_need():
    baseline = read_baseline(str(ROOT / "tests/baseline/format-1.json"))
    expected = expectations(baseline.shards("ci/unit", "NVIDIA H100"))["b"]
    assert expected[:4] == ((GIB, 8 * GIB), "live", 2 * GIB, None)
