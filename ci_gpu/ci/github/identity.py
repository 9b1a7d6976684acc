"""Describes GitHub Actions and its jobs."""

import json

from ci_gpu.ci.github.matrix import MATRIX_VARIABLE, matrix_label, public_matrix
from ci_gpu.ci.system import CiSystem, JobDescription, Read, first_set, join_key, public_url
from ci_gpu.model.errors import UserError
from ci_gpu.model.job import TraceParent

# The Action sets this variable to `job.check_run_id`, which the runner does not export.
CHECK_RUN_VARIABLE = "CI_GPU_GITHUB_CHECK_RUN_ID"
_RECEIVER_PARENT = "github-receiver"
_MAX_EVENT_FIELD_CHARACTERS = 255


def _describe(read: Read) -> JobDescription:
    run_id = read("GITHUB_RUN_ID")
    attempt = _attempt(read)
    check_run_id = read(CHECK_RUN_VARIABLE)
    repository_url = _repository_url(read)
    job_url = ""
    attempt_url = ""
    if repository_url:
        run_url = f"{repository_url}/actions/runs/{run_id}"
        job_url = f"{run_url}/job/{check_run_id}" if check_run_id else run_url
        attempt_url = f"{run_url}/attempts/{attempt}"
    ref = read("GITHUB_REF")
    is_tag = read("GITHUB_REF_TYPE") == "tag"
    key = _job_key(read)
    return JobDescription(
        key=key,
        shard=key,
        attempt=attempt,
        head_revision=_event_field(read, "pull_request", "head", "sha") if read("GITHUB_HEAD_REF") else "",
        job_id=check_run_id or f"{run_id}-{attempt}-{read('GITHUB_JOB')}",
        job_name=read("GITHUB_JOB"),
        job_url=job_url,
        pipeline=read("GITHUB_WORKFLOW"),
        run_id=run_id,
        run_url=attempt_url,
        worker_name=read("RUNNER_NAME"),
        repository_url=repository_url,
        revision=read("GITHUB_SHA"),
        branch="" if is_tag else first_set(read, "GITHUB_HEAD_REF", "GITHUB_REF_NAME"),
        tag=read("GITHUB_REF_NAME") if is_tag else "",
        change_id=ref.split("/")[2] if ref.startswith("refs/pull/") else "",
        base_branch=read("GITHUB_BASE_REF"),
    )


def _attempt(read: Read) -> str:
    return read("GITHUB_RUN_ATTEMPT") or "1"


def _repository_url(read: Read) -> str:
    server = public_url(read("GITHUB_SERVER_URL"))
    repository = read("GITHUB_REPOSITORY")
    return f"{server}/{repository}" if server and repository else ""


def _job_key(read: Read) -> str:
    key = join_key(read("GITHUB_WORKFLOW"), read("GITHUB_JOB"))
    matrix_values = matrix_label(read(MATRIX_VARIABLE))
    return f"{key} ({matrix_values})" if matrix_values else key


def _event_field(read: Read, *keys: str) -> str:
    """Returns the string at the path `keys` in the JSON of the workflow's event, or "" if there is none."""
    try:
        with open(read("GITHUB_EVENT_PATH"), "rb") as file:
            value = json.load(file)
        for key in keys:
            value = value[key]
    except (OSError, ValueError, RecursionError, LookupError, TypeError):
        return ""
    if not isinstance(value, str):
        return ""
    return value[:_MAX_EVENT_FIELD_CHARACTERS].encode(errors="replace").decode()


def _is_default_branch(read: Read) -> bool:
    event = read("GITHUB_EVENT_NAME")
    if event == "schedule":  # scheduled workflows always run on the default branch
        return True
    # Other events can report the default branch while running a fork's code.
    if event not in ("push", "workflow_dispatch"):
        return False
    return read("GITHUB_REF") == f"refs/heads/{_event_field(read, 'repository', 'default_branch')}"


def _receiver_parent(read: Read) -> TraceParent:
    """Returns the job's span, with the ids that the OpenTelemetry Collector's GitHub receiver derives.

    If the check run's id is unknown, returns the span of the whole workflow run instead.
    """
    from hashlib import sha256

    if not read("GITHUB_RUN_ID"):
        raise UserError(f"the parent {_RECEIVER_PARENT} needs GITHUB_RUN_ID")
    run = read("GITHUB_RUN_ID") + _attempt(read)
    check_run_id = read(CHECK_RUN_VARIABLE)
    span = f"{check_run_id}-j" if check_run_id else f"{run}s"
    trace_id = sha256(f"{run}t".encode()).hexdigest()[:32]
    span_id = sha256(span.encode()).hexdigest()[16:32]
    return TraceParent(trace_id, span_id, _RECEIVER_PARENT)


GITHUB = CiSystem(
    "github",
    signs=("GITHUB_ACTIONS", "GITHUB_RUN_ID"),
    # RUNNER_TRACKING_ID is unique to each job. A `container:` job lacks it, but has a unique host name
    # instead.
    key_variables=(
        "GITHUB_RUN_ID",
        "GITHUB_RUN_ATTEMPT",
        "GITHUB_JOB",
        "RUNNER_NAME",
        "RUNNER_TEMP",
        "RUNNER_TRACKING_ID",
    ),
    describe=_describe,
    is_default_branch=_is_default_branch,
    json_variables={MATRIX_VARIABLE: public_matrix},
    token_variables=(
        r"ACTIONS_(\w*_TOKEN|ID_TOKEN_REQUEST_URL|RUNNER_INPUT_\w+)",
        r"(GITHUB|GH)(_ENTERPRISE)?_TOKEN",
        r"(INPUT|STATE)_.*",  # an action's inputs and state can hold any secret
    ),
    named_parents={_RECEIVER_PARENT: _receiver_parent},
    process_variables=("RUNNER_TRACKING_ID",),
    job_process_name="Runner.Worker",
    cleanup_variable="RUNNER_TRACKING_ID",
    steps_module="ci_gpu.ci.github.steps",
    hook_commands={
        "github-start": "ci_gpu.ci.github.hooks.start",
        "github-early-stop": "ci_gpu.ci.github.hooks.early_stop",
        "github-stop": "ci_gpu.ci.github.hooks.stop",
        "github-overview": "ci_gpu.ci.github.hooks.overview",
    },
)
