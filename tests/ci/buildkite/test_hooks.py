import json
import shutil

import pytest

from ci_gpu.ci.buildkite.hooks.plugin_options import option_variables
from ci_gpu.model.records import End, Sample
from ci_gpu.model.units import GIB
from tests.ci.buildkite.agent import Job
from tests.ci.podman import write_tool
from tests.ci.sidecars import exposed, follow, sidecars
from tests.support.program import ROOT
from tests.support.receiver import Receiver
from tests.support.waiting import wait_for

TRACE, HOOK_SPAN, JOB_SPAN = "ab" * 16, "cd" * 8, "ef" * 8


def test_a_plugin_through_the_launcher_with_oidc(simulated, launched, receiver):
    with Receiver() as agents_receiver:
        injected = {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": agents_receiver.url,
            "OTEL_EXPORTER_OTLP_TRACES_HEADERS": "x-agent=header-secret",
            "TRACEPARENT": f"00-{TRACE}-{HOOK_SPAN}-01",
            "BUILDKITE_TRACING_TRACEPARENT": f"00-{TRACE}-{JOB_SPAN}-01",
        }
        job = Job(simulated, launched / "buildkite-hooks/hooks", **injected)
        receiver.play(401)
        assert job.begin(endpoint=receiver.url, oidc_audience="it's $us", batch_interval=0.3) == (0, "")
        follow(simulated, job.env)
        assert job.command("ci-gpu mark work") == (0, "")
        assert "-secret" not in exposed(simulated)
        wait_for(receiver.events, "a batch")
        assert job.end(exit_status=7).status == 0
        assert not agents_receiver.requests
    assert [request.headers["authorization"] for request in receiver.requests[:2]] == [
        "Bearer token-1",
        "Bearer token-2",
    ]
    assert "-secret" not in repr(receiver.requests)
    assert job.calls("oidc")[0].splitlines() == [
        "oidc",
        "request-token",
        "--audience",
        "it's $us",
        "--lifetime",
        "300",
    ]
    span = receiver.spans("ci.gpu.samples")[0]
    assert (span.trace_id, span.parent_span_id) == (TRACE, JOB_SPAN)
    assert span.attributes["buildkite.job.id"] == span.resource["buildkite.job.id"] == "job-1"
    assert simulated.records(End)[0].exit_status == 7
    (annotation,) = job.calls("annotate")
    assert "Peak memory" in annotation
    assert not list(simulated.cwd.iterdir())


def test_parallel_jobs_under_agent_hooks_each_annotate_once(simulated, launched):
    hooks = simulated.folder / "hooks"
    hooks.mkdir()
    for hook in (launched / "buildkite-hooks/hooks").iterdir():
        (hooks / hook.name).symlink_to(hook)
    jobs = {
        shell: Job(simulated, hooks, shell, job_id=shell, BUILDKITE_LABEL="<b>") for shell in ("sh", "bash")
    }
    for job in jobs.values():
        assert job.begin() == job.begin() == (0, "")
    assert len(sidecars(simulated)) == 2
    for name, job in jobs.items():
        follow(simulated, job.env)
        assert job.end().status == 0
        assert job.end() == (0, "")
        (annotation,) = job.calls("annotate")
        assert f"--context\nci-gpu-{name}\n" in annotation
        assert "<b>" not in annotation


def test_copied_hooks_upload_the_reports_even_if_post_command_is_skipped(simulated):
    job = Job(simulated, shutil.copytree(ROOT / "buildkite-hooks/hooks", simulated.folder / "hooks"))
    job.begin(artifact=True)
    follow(simulated, job.env)
    done = job.hook("pre-exit")
    assert done.status == 0
    assert "failed" not in done.log
    assert job.calls("artifact") == ["artifact\nupload\nci-gpu-job-1.json;ci-gpu-job-1.html\n"]
    assert 'href="artifact://ci-gpu-job-1.html"' in job.calls("annotate")[0]


def test_after_a_cancel_a_silent_receiver_does_not_keep_the_annotation_back(simulated, receiver):
    receiver.always = "silent"
    job = Job(simulated, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url, OTEL_EXPORTER_OTLP_TIMEOUT="300000")
    job.begin()
    follow(simulated, job.env)
    assert job.command("kill -TERM 0").status == -15  # as the agent signals the command's whole group
    simulated.wait_for_samples()
    done = job.end(exit_status=-1)
    assert done.status == 0
    assert "not sent" in done.log
    assert "Peak memory" in job.calls("annotate")[0]


def test_the_sidecar_outlives_the_hook_but_not_the_bootstrap(simulated):
    job = Job(simulated)
    job.begin()
    follow(simulated, job.env)
    simulated.wait_for_samples(3)
    job.bootstrap.kill()
    assert simulated.wait_for_record(End).reason == "process_ended"


@pytest.mark.parametrize("fault", ["no python", "no ci-gpu", "crash"])
def test_a_failure_is_one_line_and_fails_only_a_job_with_a_budget(simulated, launched, fault):
    hooks = launched / "buildkite-hooks/hooks"
    if fault == "no ci-gpu":
        hooks = shutil.copytree(hooks, simulated.folder / "hooks")
    if fault == "crash":
        write_tool(simulated, "ci-gpu", "echo 'half a line; exit 9'; echo crashed >&2; exit 1")
    simulated.env |= {"CI_GPU_PYTHON": "false", "CI_GPU_CACHE_DIR": str(simulated.folder / "cold")}
    job = Job(simulated, hooks)
    begun = job.begin(interval=1)
    job.options |= {"max-memory": "", "min-utilization": None, "fail-on": []}  # as unset variables leave them
    assert (begun.status, begun.log.count("\n"), job.end()) == (0, 1, (0, ""))
    gated = Job(simulated, hooks, job_id="gated")
    assert gated.begin(max_memory="1TiB").status == 0
    assert gated.end().status != 0


def test_a_failing_annotate_fails_nothing(simulated):
    job = Job(simulated, CI_GPU_STRICT="1")
    write_tool(simulated, "buildkite-agent", "echo 422 >&2; exit 1")
    assert "CI_GPU_INTERVAL" in job.begin(interval="soon").log
    done = job.end()
    assert done.status == 0
    assert "'buildkite-agent annotate' failed: 422" in done.log


def test_a_budget_fails_a_passing_command_and_hides_no_failure(program, nvidia):
    nvidia.add_gpu(memory_used_bytes=2 * GIB)
    job = Job(program)
    job.begin(max_memory="1TiB", min_coverage=0.01)
    follow(program, job.env)
    program.wait_for_samples(3)
    assert job.end().status == 0
    job.options["max-memory"] = "1GiB"
    assert job.end().status == 1
    assert any("--style\nerror" in text and "Budget exceeded" in text for text in job.calls("annotate"))
    del job.env["_CI_GPU_BUDGET_STATUS"]  # of the ending before
    done = job.end(exit_status=7)
    assert (done.status, "Budget exceeded" in done.log) == (0, True)


@pytest.mark.parametrize("spelling", ["max-memory", "MAX_MEMORY"])
def test_a_breach_is_annotated_and_uploaded_once(program, nvidia, spelling):
    nvidia.add_gpu(memory_used_bytes=2 * GIB)
    job = Job(program)
    job.options = {spelling: GIB, "artifact": True}
    assert job.hook("pre-command") == (0, "")
    follow(program, job.env)
    assert job.end().status == 1
    (annotation,) = job.calls("annotate")
    assert "**Budget exceeded:** GPU 0 reached 2.0 GiB" in annotation
    assert len(job.calls("artifact")) == 1


def test_a_misspelt_option_is_named(simulated):
    begun = Job(simulated).begin(max_memroy="1GiB", interval=1)
    assert begun == (0, "ci-gpu: ignoring options that the plugin does not have: max-memroy\r\n")


def test_an_agents_own_strict_hook_can_source_ours_with_busyboxs_readlink(simulated, launched):
    write_tool(simulated, "readlink", 'test $# = 2 -o "$2" = -- && exec /usr/bin/readlink "$@"')  # one file
    (simulated.folder / "pre-command").write_text(f'. "{launched}/buildkite-hooks/hooks/pre-command"\n')
    for shell in ("sh", "bash"):
        job = Job(simulated, simulated.folder, shell, job_id=shell)
        assert job.begin() == (0, "")
        follow(simulated, job.env)


def test_under_the_docker_plugin_only_a_later_containers_device_is_sampled(program, nvidia, podman):
    for utilization in (10, 20, 30):
        nvidia.add_gpu(utilization=utilization)
    podman("--label=com.buildkite.job-id=neighbour", "--device=nvidia.com/gpu=0")
    job = Job(program, BUILDKITE_PLUGINS='[{"docker#v5.13.0": {}}]', CUDA_VISIBLE_DEVICES="0")
    assert job.begin() == (0, "")
    podman("--label=com.buildkite.job-id=job-1", "--device=nvidia.com/gpu=2", "--env=KEY=its-secret")
    follow(program, job.env)
    assert "-secret" not in exposed(program)
    assert job.end().status == 0
    assert {reading.utilization for sample in program.records(Sample) for reading in sample.readings} == {30}


def test_options_become_variables():
    options = {"devices": [0, 1], "metrics": True, "headers": ["a=1", "b=2"], "dir": None, "endpoint": ""}
    variables = option_variables({"BUILDKITE_PLUGIN_CONFIGURATION": json.dumps(options)})
    assert variables == {"CI_GPU_DEVICES": "0,1", "CI_GPU_METRICS": "True", "CI_GPU_HEADERS": "a=1,b=2"}
    for odd in ("", "null", "[1]", "{"):
        assert option_variables({"BUILDKITE_PLUGIN_CONFIGURATION": odd}) == {}


@pytest.mark.parametrize("company", ["plugin", "plugin by name", "additional hooks", "repository hook", None])
def test_a_breach_fails_the_job_and_keeps_no_other_hook_from_running(program, company):
    write_tool(program, "ci-gpu", 'test "$1 $2" != "buildkite-stop --check"')  # as it answers a breach
    plugins = [{"github.com/OWNER/ci-gpu#main": {"max-memory": "1GiB", "interval": 1}}]
    plugins += [{"github.com/buildkite-plugins/cache#v1": None}] if company == "plugin" else []
    plugins += ["github.com/buildkite-plugins/cache"] if company == "plugin by name" else []
    program.env["BUILDKITE_ADDITIONAL_HOOKS_PATHS"] = "/hooks" if company == "additional hooks" else ""
    if company == "repository hook":
        (program.cwd / ".buildkite/hooks").mkdir(parents=True)
        (program.cwd / ".buildkite/hooks/pre-exit").touch()
    job = Job(program, BUILDKITE_PLUGINS=json.dumps(plugins))
    job.begin(max_memory="1GiB")
    job.env["BUILDKITE_COMMAND_EXIT_STATUS"] = "0"
    assert [job.hook("post-command").status, job.hook("pre-exit").status] == [0, 0 if company else 1]
    assert job.env["BUILDKITE_COMMAND_EXIT_STATUS"] == "1"
