"""One line in a workflow keeps a baseline in GitHub's cache."""

import hashlib
import json
import shutil
import subprocess
from itertools import count

import pytest
import yaml

from ci_gpu.baseline.storage.file import Baseline
from ci_gpu.settings import timeouts
from tests.baseline import runs
from tests.ci.github.cache_service import MAIN, CacheService
from tests.ci.github.job import InProcessJob
from tests.ci.github.runner import Runner
from tests.support.program import ROOT, need_program

PULL = "refs/pull/7/merge"
GATED = {"baseline": "true", "max_memory_growth": "10%"}
_builds = count(1)


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setattr(timeouts, "CACHE_RETRY_WAITS_S", (0, 0))
    with CacheService() as service:
        yield service
        service.shutdown()


@pytest.fixture
def build(program, cache):
    """The variables of a new build of a ref."""
    event = program.folder / "event.json"
    event.write_text(
        json.dumps({"repository": {"default_branch": "main"}, "pull_request": {"head": {"sha": "abc"}}})
    )

    def variables(ref):
        about = {"GITHUB_REF": ref, "GITHUB_EVENT_PATH": str(event), "GITHUB_RUN_ID": str(next(_builds))}
        about |= {"GITHUB_EVENT_NAME": "pull_request" if ref == PULL else "push"}
        return cache.variables(ref) | about

    return variables


@pytest.fixture
def workflow(program, build):
    """Runs a build of one job, whose test needs so many GiB. It gives the post step, with all warnings."""

    def run(ref, size_gib, status="success", variables=None, **inputs):
        inputs = GATED | {"github_job_status": status} | inputs
        job = InProcessJob(program, **build(ref) | (variables or {}))
        first = job.start(**inputs)
        assert first.status == 0
        job.record(size_gib)
        post = job.step("github-stop", **inputs)
        return post._replace(warnings=first.warnings + post.warnings)

    return run


def saved_runs(cache):
    baseline = Baseline.parse("saved", cache.blobs[cache.entries[-1].blob])
    [kind] = baseline.history_keys()
    return baseline.shards(*kind)


def test_githubs_own_client_works_with_the_stand_in(program, cache):
    client = ROOT / ".tools/npm/node_modules/@actions/cache/lib/cache.js"
    need_program("node" if client.exists() else "@actions/cache")
    script = f"""
        import fs from 'node:fs';
        import * as cache from '{client}';
        fs.writeFileSync('kept', 'first');
        await cache.saveCache(['kept'], 'prefix-1');
        fs.writeFileSync('kept', 'second');
        await cache.saveCache(['kept'], 'prefix-2');
        fs.rmSync('kept');
        const found = [await cache.restoreCache(['kept'], 'other')];
        found.push(await cache.restoreCache(['kept'], 'x', ['prefix-']));
        fs.writeFileSync('found', JSON.stringify([...found, fs.readFileSync('kept', 'utf8')]));
    """
    environ = program.env | cache.variables(MAIN) | {"RUNNER_TEMP": program.env["TMPDIR"]}
    command = [need_program("node"), "--input-type=module", "-e", script]
    subprocess.run(command, env=environ, cwd=program.cwd, check=True, timeout=60)
    assert json.loads((program.cwd / "found").read_text()) == [None, "prefix-2", "second"]


def test_through_the_action_with_a_real_sampler(program, build, cache, job):
    def run(ref, size_gib):
        runner = Runner(program, **build(ref))
        main = runner.main(**GATED, github_job_status="success")
        assert main.status == runner.shell(job(size_gib)).status == 0
        post = runner.post(main)
        assert "signed-secret" not in main.log + post.log + post.summary
        return post

    first = run(MAIN, 10)
    assert (first.status, first.told("warning"), len(cache.entries)) == (0, [], 1)
    grown = run(PULL, 13)
    assert (grown.status, "`test_attention` needs 30% more memory than on main" in grown.summary) == (1, True)
    (program.cwd / "unit.json").write_text(json.dumps(runs.run(runs.needs("a", 2))))
    overview = Runner(program, **build(PULL)).main(command="overview", reports="unit.json", **GATED)
    assert (overview.status, "**Growth not checked:**" in overview.summary) == (0, True)


def test_a_pull_request_is_held_to_main(workflow, cache):
    first = workflow(MAIN, 10)
    assert (first.status, first.warnings, len(cache.entries)) == (0, "", 1)
    assert first.summary.startswith("**Growth not checked:** there is no baseline yet")
    same, grown = workflow(PULL, 10), workflow(PULL, 13)
    assert (same.status, grown.status, len(cache.entries)) == (0, 1, 1)
    assert "No change against main (1 run, too few to compare times)." in same.summary
    assert "`test_attention` needs 30% more memory than on main" in grown.summary
    assert (workflow(MAIN, 13).status, len(saved_runs(cache))) == (1, 2)  # or main would fail for ever


@pytest.mark.parametrize(
    ("ref", "status", "variables"),
    [
        (MAIN, "failure", {}),
        ("refs/heads/topic", "success", {}),
        (MAIN, "success", {"GITHUB_EVENT_NAME": "pull_request_target"}),
        (MAIN, "success", {"ACTIONS_CACHE_MODE": "read"}),
    ],
)
def test_only_a_passing_run_of_the_default_branch_is_saved(workflow, cache, ref, status, variables):
    done = workflow(ref, 10, status, variables, max_memory_growth="")
    assert (done.status, done.warnings, cache.reserved) == (0, "", {})


@pytest.mark.parametrize("trouble", ["down", "gone", "read-only", "unreadable"])
def test_a_cache_in_trouble_fails_no_job_without_a_limit_and_hides_no_history(workflow, cache, trouble):
    cache.is_read_only = trouble == "read-only"
    cache.failing = {
        "down": ("GetCacheEntryDownloadURL", "CreateCacheEntry"),
        "unreadable": ("GetCacheEntryDownloadURL",),
    }.get(trouble, ())
    variables = {"ACTIONS_RESULTS_URL": ""} if trouble == "gone" else {}
    done = workflow(MAIN, 10, variables=variables, max_memory_growth="")
    assert (done.status, cache.entries) == (0, [])
    assert "cannot save the baseline" in done.warnings


def test_a_cache_that_fails_is_asked_again_and_then_the_gate_cannot_tell(workflow, cache):
    workflow(MAIN, 10)
    cache.failures_left = 2
    grown = workflow(PULL, 13)
    assert ("Budget exceeded" in grown.summary, "cannot restore" in grown.warnings) == (True, False)
    cache.failures_left = 99
    blind = workflow(PULL, 13)
    assert blind.status == 3
    assert blind.summary.startswith("**Budget not checked:** cannot restore the baseline")
    assert "no baseline yet" not in blind.summary


@pytest.mark.parametrize(
    ("trouble", "status", "title"),
    [
        ("none", 0, "Growth not checked"),
        ("cache", 3, "Budget not checked"),
        ("report", 3, "Budget not checked"),
    ],
)
def test_the_overview_says_what_it_has_not_checked(program, build, cache, trouble, status, title):
    (program.cwd / "reports").mkdir()
    (program.cwd / "reports/unit.json").write_text(json.dumps(runs.run(runs.needs("a", 2))))
    if trouble == "report":
        (program.cwd / "reports/torn.json").write_text('{"format": 1, "dev')
    cache.failures_left = 99 if trouble == "cache" else 0
    job = InProcessJob(program, **build(PULL))
    done = job.step("github-overview", reports=str(program.cwd / "reports"), **GATED)
    assert (done.status, f"**{title}:**" in done.summary) == (status, True)


def test_a_damaged_entry_is_told_of_and_main_starts_anew(workflow, cache):
    workflow(MAIN, 10)
    cache.blobs[cache.entries[0].blob] = b"{"
    assert (workflow(PULL, 10).status, workflow(PULL, 10, max_memory_growth="").status) == (3, 0)
    assert "is damaged" in workflow(MAIN, 10, max_memory_growth="").warnings
    assert (len(cache.entries), len(saved_runs(cache))) == (2, 1)


def test_the_history_of_format_1_is_carried_on(workflow, cache):
    workflow(MAIN, 10)
    [entry] = cache.entries
    cache.entries[0] = entry._replace(version=hashlib.sha256(b"ci-gpu baseline 1").hexdigest())
    cache.blobs[entry.blob] = cache.blobs[entry.blob].replace(b'"format":2', b'"format":1')
    workflow(MAIN, 10)
    assert (cache.entries[1].version, len(saved_runs(cache))) == (entry.version, 2)


def test_a_later_check_says_that_the_cache_has_failed(program, build, cache):
    cache.failures_left = 99
    job = InProcessJob(program, **build(PULL))
    job.start(baseline="true")
    job.record(1)
    for command_line in (
        "check --max-memory-growth 10%",
        "compare {CI_GPU_BASELINE} {CI_GPU_DIR} --max-memory-growth 10%".format(**job.env),
        "check --fail-on gpu_tests_skipped",
    ):
        step = job.step(command_line)
        assert (step.status, "cannot restore the baseline" in step.warnings) == (3, True)


def test_each_leg_of_a_matrix_has_its_own_baseline(workflow, cache):
    assert workflow(MAIN, 10, github_matrix='{"cuda": 12}').status == 0
    assert workflow(MAIN, 20, github_matrix='{"cuda": 13}').status == 0
    assert workflow(PULL, 20, github_matrix='{"cuda": 12}').status == 1


def inputs_of(step):
    return {name.replace("-", "_"): str(value).lower() for name, value in step["with"].items()}


def test_shards_upload_their_reports_and_the_last_job_saves_them(program, build, cache):
    example = yaml.safe_load((ROOT / "integrations/github/shards.yml").read_text())
    shards_inputs = inputs_of(example["jobs"]["unit"]["steps"][0])

    def run(ref, sizes_gib):
        variables, folder = build(ref), program.cwd / "reports"
        shutil.rmtree(folder, ignore_errors=True)
        for shard, size_gib in enumerate(sizes_gib):
            job = InProcessJob(program, **variables)
            inputs = {"github_matrix": json.dumps({"shard": shard}), "github_job_status": "success"}
            first_inputs = inputs | shards_inputs
            job.start(**first_inputs)
            job.record(size_gib, f"test_{shard}")
            (folder / str(shard)).mkdir(parents=True)
            shutil.copy(job.step("github-early-stop", **inputs).outputs["report-path"], folder / str(shard))
            assert "vanished" not in job.step("github-stop", **first_inputs).summary
        return InProcessJob(program, **variables).step("github-overview", reports=str(folder), **GATED)

    first = run(MAIN, (10, 4))
    assert (first.status, "2 GPU jobs, none failed" in first.summary) == (0, True)
    assert (len(cache.entries), sorted(list(shard.tests) for shard in saved_runs(cache))) == (
        1,
        [["test_0"], ["test_1"]],
    )
    grown = run(PULL, (10, 6))
    assert (grown.status, "`test_1` needs 50% more memory" in grown.summary) == (1, True)
    assert len(cache.entries) == 1


@pytest.mark.parametrize(("limits", "saved_count"), [({}, 2), ({"max_memory": "12GiB"}, 1)])
def test_growth_that_fails_a_stop_step_on_main_is_saved(program, build, workflow, cache, limits, saved_count):
    workflow(MAIN, 10)
    job = InProcessJob(program, **build(MAIN))
    job.start(baseline="true")
    job.record(13)
    stop = job.step("github-early-stop", **GATED, **limits, github_job_status="success")
    post = job.step("github-stop", baseline="true", github_job_status="failure")
    assert (stop.status, post.status, len(saved_runs(cache))) == (1, 0, saved_count)
