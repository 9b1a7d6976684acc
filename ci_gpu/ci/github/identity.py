"""GitHub Actions."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ci_gpu.ci.system import Description, Read, System, public_url
from ci_gpu.inprocess.redaction import placeholder
from ci_gpu.inprocess.secret_values import SecretFinder
from ci_gpu.model.job import TraceParent

CHECK_RUN_VARIABLE = "CI_GPU_GITHUB_CHECK_RUN_ID"  # `job.check_run_id`, for which the runner has no variable
MATRIX_VARIABLE = "CI_GPU_GITHUB_MATRIX"  # `toJSON(matrix)`, likewise
_MAX_VALUE_CHARACTERS = 40
_TRUSTED_EVENTS = (
    "push",
    "schedule",
    "workflow_dispatch",
)  # others name the default branch, and may run a fork's code


def _describe(read: Read) -> Description:
    run_id = read("GITHUB_RUN_ID")
    attempt = _attempt(read)
    check_run_id = read(CHECK_RUN_VARIABLE)
    server = public_url(read("GITHUB_SERVER_URL"))
    repository = read("GITHUB_REPOSITORY")
    repository_url = server and repository and f"{server}/{repository}"
    run_url = repository_url and f"{repository_url}/actions/runs/{run_id}"
    ref = read("GITHUB_REF")
    is_tag = read("GITHUB_REF_TYPE") == "tag"
    leg = ", ".join(_matrix_values(_parsed(read(MATRIX_VARIABLE))))
    key = "/".join(filter(None, (read("GITHUB_WORKFLOW"), read("GITHUB_JOB")))) + (leg and f" ({leg})")
    return Description(
        key=key,
        shard=key,
        attempt=attempt,
        head_revision=_from_event(read, "pull_request", "head", "sha") if read("GITHUB_HEAD_REF") else "",
        job_id=check_run_id or f"{run_id}-{attempt}-{read('GITHUB_JOB')}",
        job_name=read("GITHUB_JOB"),
        job_url=run_url and (f"{run_url}/job/{check_run_id}" if check_run_id else run_url),
        pipeline=read("GITHUB_WORKFLOW"),
        run_id=run_id,
        run_url=run_url and f"{run_url}/attempts/{attempt}",
        worker_name=read("RUNNER_NAME"),
        repository_url=repository_url,
        revision=read("GITHUB_SHA"),
        branch="" if is_tag else read("GITHUB_HEAD_REF") or read("GITHUB_REF_NAME"),
        tag=read("GITHUB_REF_NAME") if is_tag else "",
        change_id=ref.split("/")[2] if ref.startswith("refs/pull/") else "",
        base_branch=read("GITHUB_BASE_REF"),
    )


def with_public_matrix(environ: Mapping[str, str], redact: Callable[[str], str]) -> Mapping[str, str]:
    """The variables, with the matrix's values redacted one by one, so that it stays JSON.

    A secret is named after its field, which is the same whatever other variables a step has.
    """
    finder = SecretFinder(environ)

    def public(field: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: public(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [public(field, item) for item in value]
        if value is None:
            return None
        text = value if isinstance(value, str) else json.dumps(value)
        return placeholder(field) if finder.is_secret_field(field, text) else redact(text)

    matrix = _parsed(environ.get(MATRIX_VARIABLE, ""))
    return {**environ, MATRIX_VARIABLE: json.dumps(public("", matrix))}


def _parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _matrix_values(value: Any) -> Iterator[str]:
    """A long one may be a command line, and only its checksum is kept."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _matrix_values(item)
    elif value is not None:
        raw = (value if isinstance(value, str) else json.dumps(value)).encode(errors="replace")
        yield raw.decode() if len(raw) <= _MAX_VALUE_CHARACTERS else f"{zlib.crc32(raw):08x}"


def _from_event(read: Read, *keys: str) -> str:
    try:
        with open(read("GITHUB_EVENT_PATH"), "rb") as file:
            value = _parsed(file.read())
    except OSError:
        return ""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value[:255].encode(errors="replace").decode() if isinstance(value, str) else ""


def _is_default_branch(read: Read) -> bool:
    event = read("GITHUB_EVENT_NAME")
    default_ref = f"refs/heads/{_from_event(read, 'repository', 'default_branch')}"
    return event in _TRUSTED_EVENTS and (event == "schedule" or read("GITHUB_REF") == default_ref)


def receiver_parent(read: Read) -> TraceParent | None:
    """The job's span as the Collector's GitHub receiver numbers it; the run's where the job's is unknown."""
    from hashlib import sha256

    if not read("GITHUB_RUN_ID"):
        return None
    run = read("GITHUB_RUN_ID") + _attempt(read)
    span = f"{read(CHECK_RUN_VARIABLE)}-j" if read(CHECK_RUN_VARIABLE) else f"{run}s"
    trace_digest, span_digest = (sha256(text.encode()).hexdigest() for text in (f"{run}t", span))
    return TraceParent(trace_digest[:32], span_digest[16:32], "github-receiver")


def _attempt(read: Read) -> str:
    return read("GITHUB_RUN_ATTEMPT") or "1"


GITHUB = System(
    "github",
    signs=("GITHUB_ACTIONS", "GITHUB_RUN_ID"),
    # The tracking id is new for each job. A `container:` job lacks it, but has a host name of its own.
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
)
