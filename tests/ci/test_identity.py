import json
import re
from fnmatch import fnmatch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ci_gpu.ci.identity import identify_job, job_folder, trace_parent
from ci_gpu.ci.own_container import own_container
from ci_gpu.ci.system import public_url
from ci_gpu.ci.tokens import without_tokens
from ci_gpu.model.job import TraceParent
from tests.ci import jobs
from tests.ci.jobs import BUILDKITE, GITHUB, GITLAB, JENKINS

TRACE, SPAN, OTHER = "ab" * 16, "cd" * 8, "ef" * 8
ID = "0123456789abcdef" * 4


@pytest.mark.parametrize(
    ("environ", "system", "job_id", "url"),
    [
        (GITHUB, "github", "12345-1-unit", "https://github.example/acme/models/actions/runs/12345"),
        (
            GITHUB | {"CI_GPU_GITHUB_CHECK_RUN_ID": "777"},
            "github",
            "777",
            "https://github.example/acme/models/actions/runs/12345/job/777",
        ),
        (BUILDKITE, "buildkite", "job-1", "https://buildkite.example/acme/tests/builds/42#job-1"),
        (GITLAB, "gitlab", "99", GITLAB["CI_JOB_URL"]),
        (JENKINS, "jenkins", "jenkins-models-PR-7-3", JENKINS["BUILD_URL"]),
    ],
)
def test_each_system_describes_the_same_job_alike(environ, system, job_id, url):
    job = identify_job(environ | {"DEPLOY_KEY": "hunter2"})
    assert (job.system, job.id, job.name, job.url) == (system, job_id, "unit", url)
    expected = {
        "cicd.pipeline.task.run.id": job_id,
        "cicd.worker.name": "gpu-1",
        "vcs.repository.url.full": "https://github.example/acme/models",
        "vcs.owner.name": "acme",
        "vcs.repository.name": "models",
        "vcs.ref.head.name": "faster",
        "vcs.ref.head.type": "branch",
        "vcs.ref.head.revision": "c0ffee",
        "vcs.ref.base.name": "main",
        "vcs.change.id": "7",
    }
    assert expected.items() <= job.resource.items()
    assert "" not in job.resource.values()
    assert "hunter2" not in repr(job)


def test_buildkite_attributes_are_on_the_resource_and_the_spans():
    job = identify_job(BUILDKITE | {"BUILDKITE_PULL_REQUEST": "false", "BUILDKITE_TAG": "v1"})
    assert job.span_attributes["buildkite.build.number"] == 42
    assert len(job.span_attributes) == 9
    assert job.span_attributes.items() <= job.resource.items()
    assert (job.resource["vcs.ref.head.name"], job.resource["vcs.ref.head.type"]) == ("v1", "tag")
    assert "vcs.change.id" not in job.resource


def test_outside_ci_there_is_only_a_host(tmp_path):
    job = identify_job({"CI": "true"}, root=str(tmp_path))
    assert (job.system, job.id, job_folder({"CI": "true"})) == (None, None, None)
    assert set(job.resource) == {"host.name", "host.arch"}


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://user:secret@host/a/b.git", "https://host/a/b.git"),
        ("https://secret@host:8443/a?token=secret#secret", "https://host:8443/a"),
        ("https://user:sec/ret@host/a", "https://host/a"),
        ("https://user:s@cret@host/a", "https://host/a"),
        ("https://host:8080/job/a@2/", "https://host:8080/job/a@2/"),
        ("ssh://git@host/a", "ssh://host/a"),
        ("git@host:a/b", "https://host/a/b"),
        ("/srv/git/a", ""),
    ],
)
def test_urls_lose_their_credentials(url, public):
    assert public_url(url) == public


@pytest.mark.parametrize(
    ("environ", "same_job", "other_jobs"),
    [
        (GITHUB, "GITHUB_ACTION", ["RUNNER_TRACKING_ID", "GITHUB_RUN_ATTEMPT", "RUNNER_NAME", "GITHUB_JOB"]),
        (BUILDKITE, "BUILDKITE_PLUGIN_NAME", ["BUILDKITE_JOB_ID"]),
        (GITLAB, "CI_JOB_STATUS", ["CI_JOB_ID", "CI_SERVER_HOST"]),
        (JENKINS, "STAGE_NAME", ["BUILD_NUMBER", "JOB_NAME", "WORKSPACE"]),
    ],
)
def test_the_key_is_the_jobs_alone(environ, same_job, other_jobs):
    assert job_folder(environ | {same_job: "2"}) == job_folder(environ)
    keys = {job_folder(environ), *(job_folder(environ | {name: "2"}) for name in other_jobs)}
    assert len(keys) == 1 + len(other_jobs)


@settings(max_examples=60, deadline=None, database=None)
@given(
    st.sampled_from([GITHUB, BUILDKITE, GITLAB, JENKINS]),
    st.text("a/:@.#? \n1é") | st.just("../\udcff") | st.just("²"),
)
def test_odd_values_raise_nothing(environ, text):
    odd = dict.fromkeys([*environ, "TRACEPARENT", "CI_INFRA_TRACE_ID"], text)
    json.dumps(identify_job(odd), ensure_ascii=False).encode()
    assert re.fullmatch(r"[\w-]{1,80}", job_folder(odd) or "none", re.ASCII)
    assert trace_parent(odd, "auto", lambda message: None) is None


def test_parents_are_taken_in_order():
    environ = {
        "CI_INFRA_TRACE_ID": TRACE,
        "CI_INFRA_COMMAND_SPAN_ID": SPAN,
        "TRACEPARENT": f" 00-{TRACE}-{SPAN}-00\n".upper(),
        "BUILDKITE_TRACING_TRACEPARENT": f"01-{TRACE}-{SPAN}-01-later",
        "CI_TRACEPARENT": f"00-{TRACE}-{SPAN}-01",
    }
    for origin in ("CI_INFRA_TRACE_ID", "TRACEPARENT", "BUILDKITE_TRACING_TRACEPARENT", "CI_TRACEPARENT"):
        assert trace_parent(environ, "auto", pytest.fail) == TraceParent(TRACE, SPAN, origin)
        environ |= {origin: "", "CI_INFRA_COMMAND_SPAN_ID": ""}
    assert trace_parent(environ, "auto", pytest.fail) is None


@pytest.mark.parametrize(
    "bad",
    [
        "secret",
        f"00-{'0' * 32}-{SPAN}-01",
        f"00-{TRACE}-{'0' * 16}-01",
        f"ff-{TRACE}-{SPAN}-01",
        f"00-{TRACE}-{SPAN}-01-x",
    ],
)
def test_a_bad_parent_is_named_and_passed_over(bad):
    warnings = []
    environ = {"TRACEPARENT": bad, "TRACESTATE": "a=1", "CI_TRACEPARENT": f"00-{TRACE}-{OTHER}-01"}
    assert trace_parent(environ, "auto", warnings.append) == TraceParent(TRACE, OTHER, "CI_TRACEPARENT")
    assert warnings == ["TRACEPARENT is not a valid trace context; ignoring it"]


def test_own_only_links_to_the_parent():
    parent = trace_parent({"TRACEPARENT": f"00-{TRACE}-{SPAN}-01", "TRACESTATE": "a=1"}, "own", pytest.fail)
    assert parent == TraceParent(TRACE, SPAN, "TRACEPARENT", link_only=True, trace_state="a=1")


@pytest.mark.parametrize(("check_run", "span_id"), [("777", "9065691a4a717534"), ("", "c502e123463f2eea")])
def test_ids_of_the_github_receiver(check_run, span_id):
    parent = trace_parent(GITHUB | {"CI_GPU_GITHUB_CHECK_RUN_ID": check_run}, "github-receiver", pytest.fail)
    assert (parent.trace_id, parent.span_id) == ("5c89a9ce56397ace4b0fd1e7c1e458a5", span_id)


def test_github_receiver_outside_github_says_so():
    warnings = []
    assert trace_parent({}, "github-receiver", warnings.append) is None
    assert "GITHUB_RUN_ID" in warnings[0]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {".dockerenv": "", "proc/self/cgroup": f"4:memory:/docker/{ID}\n"},
            {"id": ID, "runtime.name": "docker"},
        ),
        (
            {"proc/self/mountinfo": f"9 8 8:1 /docker/containers/{ID}/hostname /etc/hostname rw\n"},
            {"id": ID},
        ),
        ({"proc/self/cgroup": f"0::/kubepods.slice/cri-containerd-{ID}.scope\n"}, {"id": ID}),
        (
            {"run/.containerenv": f'engine="podman-4.3.1"\nname="job"\nid="{ID}"\nimage="cuda:12"\n'},
            {"id": ID, "name": "job", "image.name": "cuda:12", "runtime.name": "podman"},
        ),
        ({"run/.containerenv": ""}, {"runtime.name": "podman"}),
        ({"proc/self/mountinfo": f"9 8 0:5 / /var/lib/docker/containers/{ID}/mounts/shm rw - tmpfs\n"}, {}),
    ],
)
def test_the_container_that_we_are_in(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    attributes = {f"container.{key}": value for key, value in expected.items()}
    assert own_container(str(tmp_path)) == attributes
    assert attributes.items() <= identify_job({}, root=str(tmp_path)).resource.items()


def test_tokens_go_and_all_else_stays():
    tokens = """ACTIONS_RUNTIME_TOKEN ACTIONS_ID_TOKEN_REQUEST_TOKEN ACTIONS_ID_TOKEN_REQUEST_URL GITHUB_TOKEN
        GH_TOKEN INPUT_TOKEN-COMMAND BUILDKITE_AGENT_ACCESS_TOKEN BUILDKITE_AGENT_JOB_API_TOKEN
        BUILDKITE_PLUGIN_CONFIGURATION BUILDKITE_PLUGIN_CI_GPU_HEADERS CI_JOB_TOKEN CI_REGISTRY_PASSWORD
        CI_REPOSITORY_URL OTEL_EXPORTER_OTLP_HEADERS OTEL_EXPORTER_OTLP_TRACES_HEADERS CI_GPU_HEADERS
        CI_GPU_ENDPOINT BUILDKITE_PLUGINS"""
    kept = dict.fromkeys(
        ["RUNNER_TRACKING_ID", "BUILDKITE_JOB_ID", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES"], "1"
    )
    assert without_tokens(dict.fromkeys(tokens.split(), "secret") | kept) == kept


@pytest.mark.parametrize(
    ("variables", "key", "attempt"),
    [
        (jobs.GITHUB | {"CI_GPU_GITHUB_MATRIX": "null"}, "Tests/unit", 1),
        (
            jobs.GITHUB | {"CI_GPU_GITHUB_MATRIX": '{"c": "cuda 13", "on": {"gpu": "h100", "n": 2}}'},
            "Tests/unit (cuda 13, h100, 2)",
            1,
        ),
        (
            jobs.GITHUB | {"CI_GPU_GITHUB_MATRIX": f'{{"run": "{"pytest -x " * 200}"}}'},
            "Tests/unit (????????)",
            1,
        ),
        (jobs.BUILDKITE | {"BUILDKITE_RETRY_COUNT": "2"}, "tests/unit", 2),
        (jobs.BUILDKITE | {"BUILDKITE_STEP_KEY": "k"}, "tests/k (unit)", 0),
        (
            jobs.BUILDKITE
            | {
                "BUILDKITE_LABEL": "cuda 13 2/4",
                "BUILDKITE_PARALLEL_JOB": "1",
                "BUILDKITE_PARALLEL_JOB_COUNT": "4",
            },
            "tests/cuda 13 N/N",
            0,
        ),
        (jobs.GITLAB | {"CI_JOB_NAME": "unit 2/3", "CI_NODE_INDEX": "2", "CI_NODE_TOTAL": "3"}, "unit", 99),
        (jobs.JENKINS, "models/unit", None),
    ],
)
def test_a_jobs_key_lasts_from_build_to_build(variables, key, attempt):
    job = identify_job(variables)
    assert (fnmatch(job.key, key), job.attempt) == (True, attempt), job.key
    named = identify_job(variables, name="mine")
    assert (named.name, named.key, named.shard) == ("mine", "mine", job.shard)


def test_a_pull_requests_head_is_recorded_beside_the_merge_commit(simulated):
    (event := simulated.folder / "event.json").write_text('{"pull_request": {"head": {"sha": "abc123"}}}')
    simulated.run("run", "--", "true", GITHUB_EVENT_PATH=event, **jobs.GITHUB)
    job = simulated.report()["job"]
    assert [job[key] for key in ("name", "key", "revision", "head_revision")] == [
        "unit",
        "Tests/unit",
        "c0ffee",
        "abc123",
    ]


@pytest.mark.parametrize(
    ("label", "key"),
    [
        ("2 GPUs", "2 GPUs"),
        ("LoRA, 4 GPUs {N}", "LoRA, 4 GPUs N"),
        ("CUDA 12 (shard {n}), 2 GPUs", "CUDA 12 (shard N), 2 GPUs"),
        ("CUDA 13 {N} of {t}", "CUDA 13 N of N"),
    ],
)
def test_parallel_jobs_share_a_key_that_keeps_the_labels_other_numbers(label, key):
    for index, total in ((0, 2), (1, 2), (3, 20), (11, 20)):
        numbers = {"BUILDKITE_PARALLEL_JOB": str(index), "BUILDKITE_PARALLEL_JOB_COUNT": str(total)}
        named = {"BUILDKITE_LABEL": label.format(n=index, N=index + 1, t=total)}
        assert identify_job(jobs.BUILDKITE | numbers | named).key == f"tests/{key}"
