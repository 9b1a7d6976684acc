"""One line in a workflow keeps a baseline, and the recipes for Buildkite and GitLab do the same."""

import hashlib
import json
import re
import shutil
import subprocess
from itertools import count

import pytest
import yaml

from ci_gpu.baseline.file import Baseline, read_baseline
from tests.baseline import runs
from tests.ci.jobs import GITLAB
from tests.integrations.agent import Job
from tests.integrations.cache_service import MAIN, CacheService
from tests.integrations.runner import Runner
from tests.support.program import ROOT, need_program

PULL = "refs/pull/7/merge"
TEST = """
import os, sys
from ci_gpu.model.records import Sample
from ci_gpu.recording.reader import open_recording
from tests.support.nvidia import GIB, Nvidia
from tests.support.program import wait_for

def count():
    return sum(isinstance(e.record, Sample) for e in open_recording(os.environ["CI_GPU_DIR"])[-1].entries())

Nvidia.attach().gpus[0].hold(int(sys.argv[1]) * GIB)
enough = count() + 15
wait_for(lambda: count() >= enough)
"""
_builds = count(1)


@pytest.fixture
def cache():
    with CacheService() as service:
        yield service
        service.shutdown()


@pytest.fixture
def job(program, nvidia):
    """The command of a job whose one test needs so many GiB."""
    nvidia.add_gpu()
    (program.cwd / "one.py").write_text(TEST)
    return lambda size_gib, name="test_attention": f"ci-gpu test --name {name} -- python one.py {size_gib}"


@pytest.fixture
def workflow(program, cache, job):
    event = program.folder / "event.json"
    event.write_text(
        json.dumps({"repository": {"default_branch": "main"}, "pull_request": {"head": {"sha": "abc"}}})
    )

    def runner(ref, **variables):
        about = {"GITHUB_REF": ref, "GITHUB_EVENT_PATH": str(event), "GITHUB_RUN_ID": str(next(_builds))}
        about |= {"GITHUB_EVENT_NAME": "pull_request" if ref == PULL else "push"}
        return Runner(program, **cache.variables(ref) | about | variables)

    def run(ref, size_gib, status="success", variables=None, **inputs):
        each = runner(ref, **variables or {})
        main = each.main(
            **{"baseline": "true", "max_memory_growth": "10%", "github_job_status": status} | inputs
        )
        assert main.status == each.shell(job(size_gib)).status == 0
        post = each.post(main)
        assert "signed-secret" not in main.log + post.log + post.summary
        return post._replace(log=main.log + post.log)

    run.runner = runner
    return run


def saved_runs(cache):
    baseline = Baseline.parse("saved", cache.blobs[cache.entries[-1].blob])
    [kind] = baseline.kinds()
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


def test_a_pull_request_is_held_to_main(workflow, cache):
    first = workflow(MAIN, 10)
    assert (first.status, first.told("warning"), len(cache.entries)) == (0, [], 1)
    assert first.summary.startswith("**Growth not checked:** there is no baseline yet")
    same, grown = workflow(PULL, 10), workflow(PULL, 13)
    assert (same.status, grown.status, len(cache.entries)) == (0, 1, 1)
    assert "No change against main (1 run, too few for times)." in same.summary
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
    assert (done.status, done.told("warning"), cache.reserved) == (0, [], {})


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
    assert "cannot save the baseline" in done.told("warning")[0]


def test_a_cache_that_fails_is_asked_again_and_then_the_gate_cannot_tell(workflow, cache):
    workflow(MAIN, 10)
    cache.failures_left = 2
    grown = workflow(PULL, 13)
    assert ("Budget exceeded" in grown.summary, "cannot restore" in grown.log) == (True, False)
    cache.failures_left = 99
    blind = workflow(PULL, 13)
    assert blind.status == 1
    assert blind.summary.startswith("**Budget not checked:** cannot restore the baseline")
    assert "no baseline yet" not in blind.summary


@pytest.mark.parametrize(
    ("trouble", "status", "title"),
    [
        ("none", 0, "Growth not checked"),
        ("cache", 1, "Budget not checked"),
        ("report", 1, "Budget not checked"),
    ],
)
def test_the_overview_says_what_it_has_not_checked(program, workflow, cache, trouble, status, title):
    (program.cwd / "reports").mkdir()
    (program.cwd / "reports/unit.json").write_text(json.dumps(runs.run(runs.needs("a", 2))))
    if trouble == "report":
        (program.cwd / "reports/torn.json").write_text('{"format": 1, "dev')
    cache.failures_left = 99 if trouble == "cache" else 0
    inputs = {"reports": "reports", "baseline": "true", "max_memory_growth": "10%"}
    done = workflow.runner(PULL).main(command="overview", **inputs)
    assert (done.status, f"**{title}:**" in done.summary) == (status, True)


def test_a_damaged_entry_is_told_of_and_main_starts_anew(workflow, cache):
    workflow(MAIN, 10)
    cache.blobs[cache.entries[0].blob] = b"{"
    assert (workflow(PULL, 10).status, workflow(PULL, 10, max_memory_growth="").status) == (1, 0)
    assert "is damaged" in workflow(MAIN, 10, max_memory_growth="").log
    assert (len(cache.entries), len(saved_runs(cache))) == (2, 1)


def test_the_history_of_format_1_is_carried_on(workflow, cache):
    workflow(MAIN, 10)
    [entry] = cache.entries
    cache.entries[0] = entry._replace(version=hashlib.sha256(b"ci-gpu baseline 1").hexdigest())
    cache.blobs[entry.blob] = cache.blobs[entry.blob].replace(b'"format":2', b'"format":1')
    workflow(MAIN, 10)
    assert (cache.entries[1].version, len(saved_runs(cache))) == (entry.version, 2)


def test_a_later_check_says_that_the_cache_has_failed(workflow, cache, job):
    cache.failures_left = 99
    runner = workflow.runner(PULL)
    main = runner.main(baseline="true")
    check = runner.shell(f"{job(1)}; ci-gpu check --max-memory-growth 10%")
    compare = runner.shell('ci-gpu compare "$CI_GPU_BASELINE" "$CI_GPU_DIR" --max-memory-growth 10%')
    skips = runner.shell("ci-gpu check --fail-on gpu_tests_skipped")
    runner.post(main)
    for step in (check, compare, skips):
        assert (step.status, "cannot restore the baseline" in step.log) == (3, True)


def test_each_leg_of_a_matrix_has_its_own_baseline(workflow, cache):
    assert workflow(MAIN, 10, github_matrix='{"cuda": 12}').status == 0
    assert workflow(MAIN, 20, github_matrix='{"cuda": 13}').status == 0
    assert workflow(PULL, 20, github_matrix='{"cuda": 12}').status == 1


def test_shards_upload_their_reports_and_the_last_job_saves_them(program, workflow, cache, job):
    def build(ref, sizes_gib):
        variables, folder = {"GITHUB_RUN_ID": str(next(_builds))}, program.cwd / "reports"
        shutil.rmtree(folder, ignore_errors=True)
        for shard, size_gib in enumerate(sizes_gib):
            runner = workflow.runner(ref, **variables)
            inputs = {"github_matrix": json.dumps({"shard": shard}), "github_job_status": "success"}
            main = runner.main(baseline="true", job_name="unit", save_baseline="false", **inputs)
            runner.shell(job(size_gib, f"test_{shard}"))
            (folder / str(shard)).mkdir(parents=True)
            shutil.copy(runner.main(command="stop", **inputs).outputs["report-path"], folder / str(shard))
            assert "vanished" not in runner.post(main).summary
        return workflow.runner(ref, **variables).main(
            command="overview", reports="reports", baseline="true", max_memory_growth="10%"
        )

    first = build(MAIN, (10, 4))
    assert (first.status, "2 GPU jobs, none failed" in first.summary) == (0, True)
    assert (len(cache.entries), sorted(list(shard.tests) for shard in saved_runs(cache))) == (
        1,
        [["test_0"], ["test_1"]],
    )
    grown = build(PULL, (10, 6))
    assert (grown.status, "`test_1` needs 50% more memory" in grown.summary) == (1, True)
    assert len(cache.entries) == 1


def test_growth_that_fails_a_stop_step_on_main_is_saved(workflow, cache, job):
    workflow(MAIN, 10)
    runner = workflow.runner(MAIN)
    main = runner.main(baseline="true", github_job_status="failure")  # as its post step will find it
    runner.shell(job(13))
    stop = runner.main(command="stop", baseline="true", max_memory_growth="10%", github_job_status="success")
    assert (stop.status, runner.post(main).status, len(saved_runs(cache))) == (1, 0, 2)


def recipe(heading):
    text = (ROOT / "docs/baseline.md").read_text().partition(f"# {heading}\n")[2]
    return yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", text)[1])


def test_the_buildkite_recipe_with_a_shared_path(program, job):
    [options] = recipe("Buildkite")["steps"][0]["plugins"][0].values()
    options["baseline"] = str(path := program.folder / "shared" / "gpu.json")

    def run(branch, size_gib):
        number = str(next(_builds))
        about = {
            "BUILDKITE_BRANCH": branch,
            "BUILDKITE_PIPELINE_DEFAULT_BRANCH": "main",
            "BUILDKITE_BUILD_ID": number,
        }
        agent = Job(
            program, job_id=number, BUILDKITE_PULL_REQUEST="false" if branch == "main" else "7", **about
        )
        agent.begin(**options)
        agent.command(job(size_gib))
        return agent.end().status, agent.calls("annotate")[-1]

    assert run("main", 10)[0] == 0
    status, annotation = run("topic", 13)
    assert (status, "needs 30% more memory" in annotation) == (1, True)
    baseline = read_baseline(str(path))
    assert len(baseline.shards(*baseline.kinds()[0])) == 1


def test_the_gitlab_recipe(program, job):
    described = recipe("GitLab")["tests"]
    program.env |= GITLAB | {"CI_PROJECT_DIR": str(program.cwd), "CI_DEFAULT_BRANCH": "main"}

    def run(branch, size_gib):
        number = str(next(_builds))
        environ = program.env | {"CI_COMMIT_BRANCH": branch, "CI_JOB_ID": number, "CI_PIPELINE_ID": number}
        exports = "".join(f'export {name}="{value}"\n' for name, value in described["variables"].items())
        script = exports + "\n".join(described["script"]).replace("pytest tests/", job(size_gib))
        return subprocess.run(
            ["sh", "-ec", script], env=environ, cwd=program.cwd, capture_output=True, text=True
        )

    assert [run("topic", 10).returncode, run("main", 10).returncode, run("topic", 10).returncode] == [0, 0, 0]
    kept = (program.cwd / described["cache"]["paths"][0]).read_bytes()
    grown = run("topic", 13)
    assert (grown.returncode, "needs 30% more memory" in " ".join(grown.stderr.split())) == (1, True)
    assert (program.cwd / described["cache"]["paths"][0]).read_bytes() == kept


def test_the_recipe_for_a_buildkite_builds_last_job(program, job):
    program.run("run", "--job-name", "unit", "--", "sh", "-c", job(4) + "; exit 3", status=3)
    program.run("report", "-o", "uploaded.json")
    tool = 'case $1 in artifact) cp uploaded.json "$4" ;; annotate) cat >annotation ;; esac'
    (program.bin / "buildkite-agent").write_text(f"#!/bin/sh\n{tool}\n")
    (program.bin / "buildkite-agent").chmod(0o755)
    script = "\n".join(recipe("The last job in Buildkite")["steps"][-1]["commands"])
    subprocess.run(["sh", "-ec", script], env=program.env, cwd=program.cwd, check=True)
    assert (program.cwd / "annotation").read_text().startswith("1 GPU job, 1 failed")
