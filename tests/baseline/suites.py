"""Made-up suites that share cached models, and the reports of their runs in any order."""

from typing import NamedTuple

from ci_gpu.model.units import MIB
from tests.baseline.runs import run
from tests.fleet.reports import device

WARM_UP_S = 2
SET_UP_S = 1


class Part(NamedTuple):
    """A test or a shared fixture. Sizes are in MiB."""

    id: str
    own: int = 0
    private: int = 0  # a fixture's own model, or a test's model in a cycle of references
    models: tuple[str, ...] = ()  # the cached ones that it uses
    fixtures: tuple[str, ...] = ()
    duration_s: float = 0.05


class Suite(NamedTuple):
    tests: list[Part]
    fixtures: dict[str, Part]
    models: dict[str, int]
    lists_tensors: bool = True  # False as in an earlier release


def random_suite(chance):
    models = {f"model {n}": chance.randint(200, 4000) for n in range(chance.randint(1, 3))}

    def some(names, share):
        return tuple(name for name in names if chance.random() < share)

    fixtures = {"session": Part("session", 0, chance.randint(0, 900), some(models, 0.3))}
    tests = []
    for file in ("a.py", "b.py", "c.py::TestC"):
        name = f"{file}::shared"
        fixtures[name] = Part(name, chance.randint(0, 500), chance.randint(0, 2000), some(models, 0.3))
        for number in range(chance.randint(2, 5)):
            garbage = chance.choice([0, 0, 0, chance.randint(100, 900)])
            asked = some(["session", name], 0.5)
            own = chance.randint(100, 5000)
            tests.append(Part(f"{file}::test_{number}", own, garbage, some(models, 0.4), asked))
    return Suite(tests, fixtures, models)


def dealt(chance, tests):
    """The tests in a random order, as a list of shards, each of which is a list of its workers' tests."""
    tests = chance.sample(tests, len(tests))
    if chance.random() < 0.5:
        files = chance.sample("abc", 3)
        tests.sort(key=lambda test: files.index(test.id[0]))
    shard_count = chance.randint(1, 2)
    worker_count = chance.randint(1, 3)
    shards = [tests[number::shard_count] for number in range(shard_count)]
    return [[shard[worker::worker_count] for worker in range(worker_count)] for shard in shards]


def reports_of(suite, shards, build, chance=None):
    """With `chance`, garbage is at times collected in mid-test, and a test at times passes on its rerun."""
    reports = []
    for number, workers in enumerate(shards):
        tests = []
        fixtures = []
        kept = []
        for worker, parts in enumerate(workers):
            _run_process(suite, parts, worker, tests, fixtures, kept, chance)
        tests.sort(key=lambda test: test["start_s"])
        peak_gib = chance.uniform(10, 70) if chance else 20
        job = {"build_id": build, "shard": f"{number} of {len(shards)}"}
        members = {"fixtures": fixtures, "kept_tensors": kept if suite.lists_tensors else []}
        reports.append(run(*tests, **members, job=job, devices=[device(peak_gib=peak_gib)]))
    return reports


def _run_process(suite, parts, worker, tests, fixtures, kept_tensors, chance):
    loaded = set()
    set_up = set()
    start_s = 0

    def load(part, private=0):
        fresh = set(part.models) - loaded
        loaded.update(fresh)
        # A model has a layer for each 100 MiB, of the same size in all models, and a tensor for the rest.
        sizes = [suite.models[name] for name in fresh]
        tensors = [[100 * MIB, sum(size // 100 for size in sizes)], [private * MIB, 1]]
        tensors += [[size % 100 * MIB, 1] for size in sizes]
        if fresh or private:
            kept_tensors.append(listed(part.id, tensors, worker=worker))
        return sum(suite.models[name] for name in fresh)

    for part in parts:
        duration_s = part.duration_s + (0 if start_s else WARM_UP_S)
        for fixture in (suite.fixtures[name] for name in part.fixtures if name not in set_up):
            set_up.add(fixture.id)
            duration_s += SET_UP_S
            if kept := fixture.private + load(fixture, fixture.private):
                fixtures.append({"id": fixture.id, "worker": worker, **_sizes(fixture.own, kept)})
        common = {"id": part.id, "worker": worker, "memory_need_bytes": MIB, "memory_need_basis": "exact"}
        if chance and chance.random() < 0.03:
            first_attempt = {"outcome": "rerun", "start_s": start_s, "duration_s": 0}
            tests.append(common | first_attempt | _sizes(part.own, load(part)))
        collected = part.private if chance and chance.random() < 0.2 else 0
        loaded_size = load(part, part.private - collected)
        if suite.lists_tensors:  # then garbage is known, and counts as own memory
            collected = part.private
        sizes = _sizes(part.own + collected, part.private - collected + loaded_size)
        tests.append(common | {"outcome": "passed", "start_s": start_s, "duration_s": duration_s} | sizes)
        start_s += duration_s


def _sizes(own, kept):
    return {"memory_own_bytes": own * MIB, "memory_kept_bytes": kept * MIB}


def listed(name, tensors, *, worker=0, released_bytes=0):
    """An item of a report's `kept_tensors`, from pairs of a size and a count."""
    sizes = {"sizes_bytes": [size for size, _ in tensors], "counts": [count for _, count in tensors]}
    return {"id": name, "worker": worker, "released_bytes": released_bytes, **sizes}
