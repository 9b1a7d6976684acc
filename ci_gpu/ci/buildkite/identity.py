"""Describes Buildkite and its jobs."""

import json
import re
from collections.abc import Mapping

from ci_gpu.ci.own_container import own_container
from ci_gpu.ci.system import (
    CiSystem,
    JobDescription,
    Read,
    TimeAllowance,
    first_set,
    join_key,
    public_url,
    whole_number,
)
from ci_gpu.model.job import Attributes

# The variable that supplies each Buildkite-specific attribute. vLLM's receiver compares several of these
# attributes with the claims in the job's OIDC token.
_ATTRIBUTES = {
    "buildkite.organization.slug": "BUILDKITE_ORGANIZATION_SLUG",
    "buildkite.pipeline.slug": "BUILDKITE_PIPELINE_SLUG",
    "buildkite.build.id": "BUILDKITE_BUILD_ID",
    "buildkite.build.number": "BUILDKITE_BUILD_NUMBER",
    "buildkite.build.branch": "BUILDKITE_BRANCH",
    "buildkite.build.commit": "BUILDKITE_COMMIT",
    "buildkite.job.id": "BUILDKITE_JOB_ID",
    "buildkite.job.label": "BUILDKITE_LABEL",
    "buildkite.agent.queue": "BUILDKITE_AGENT_META_DATA_QUEUE",
}
_DOCKER_PLUGIN = r"(?:.*/)?docker(?P<compose>-compose)?(?:-buildkite-plugin)?(?:\.git)?(?:#.*)?"


def _describe(read: Read) -> JobDescription:
    job_id = read("BUILDKITE_JOB_ID")
    build_url = public_url(read("BUILDKITE_BUILD_URL"))
    pull_request = _pull_request(read)
    step = _step_name(read)
    return JobDescription(
        key=join_key(read("BUILDKITE_PIPELINE_SLUG"), step),
        shard=f"{step} {read('BUILDKITE_PARALLEL_JOB')}".strip(),
        attempt=read("BUILDKITE_RETRY_COUNT") or "0",
        head_revision=read("BUILDKITE_COMMIT") if pull_request else "",
        job_id=job_id,
        job_name=first_set(read, "BUILDKITE_LABEL", "BUILDKITE_STEP_KEY"),
        job_url=f"{build_url}#{job_id}" if build_url else "",
        pipeline=read("BUILDKITE_PIPELINE_SLUG"),
        run_id=read("BUILDKITE_BUILD_ID"),
        run_url=build_url,
        worker_name=read("BUILDKITE_AGENT_NAME"),
        worker_id=read("BUILDKITE_AGENT_ID"),
        repository_url=read("BUILDKITE_REPO"),
        revision=read("BUILDKITE_COMMIT"),
        branch=read("BUILDKITE_BRANCH"),
        tag=read("BUILDKITE_TAG"),
        change_id=pull_request,
        base_branch=read("BUILDKITE_PULL_REQUEST_BASE_BRANCH"),
        own_attributes=_own_attributes(read),
    )


def _own_attributes(read: Read) -> Attributes:
    attributes: dict[str, str | int] = {key: read(name) for key, name in _ATTRIBUTES.items() if read(name)}
    build_number = read("BUILDKITE_BUILD_NUMBER")
    if re.fullmatch("[0-9]{1,18}", build_number):  # at most 18 digits, so that it fits in 64 bits
        attributes["buildkite.build.number"] = int(build_number)
    return attributes


def _pull_request(read: Read) -> str:
    """Returns the pull request's number, which is empty in other builds."""
    number = read("BUILDKITE_PULL_REQUEST")
    return "" if number == "false" else number


def _step_name(read: Read) -> str:
    """Returns a name that a step's parallel jobs share, and that differs between the legs of a matrix."""
    key = read("BUILDKITE_STEP_KEY")
    label = read("BUILDKITE_LABEL")
    index = read("BUILDKITE_PARALLEL_JOB")
    if index.isdecimal():
        return key or _without_job_number(label, int(index), read("BUILDKITE_PARALLEL_JOB_COUNT"))
    if not key:
        return label
    # Include the label, because the legs of a matrix share a key and differ only in their labels.
    return key if label in ("", key) else f"{key} ({label})"


def _without_job_number(label: str, index: int, total: str) -> str:
    """Replaces a parallel job's number in its label with N. Other numbers, as in "2 GPUs", are left alone."""
    number = rf"\b0?(?:{index}|{index + 1})\b"
    for pattern, replacement in (
        (rf"{number}(\s*(?:/|of)\s*){re.escape(total)}\b", r"N\1N"),  # 2/4, 2 of 4
        (rf"(?i)(#|\b(?:shard|part|group|split|job)[ _-]?){number}", r"\1N"),  # #2, shard 2
        (rf"{number}(\W*)$", r"N\1"),  # at the label's end
    ):
        changed = re.sub(pattern, replacement, label)
        if changed != label:
            return changed
    return label


def _is_default_branch(read: Read) -> bool:
    branch = read("BUILDKITE_BRANCH")
    if _pull_request(read) or not branch:
        return False
    return branch == read("BUILDKITE_PIPELINE_DEFAULT_BRANCH")


def _time_allowance(read: Read) -> TimeAllowance | None:
    minutes = whole_number(read("BUILDKITE_TIMEOUT"))
    return TimeAllowance(60 * minutes) if minutes else None


def _container_label(environ: Mapping[str, str]) -> str | None:
    """Returns the label that the docker or docker-compose plugin puts on the job's container."""
    job_id = environ.get("BUILDKITE_JOB_ID", "").strip()
    label_key = _label_key(environ) if job_id else None
    if label_key is None:
        return None
    # Detect whether this process is already inside that container. The plugins can pass the job's variables
    # into the container, but not the agent's own variables.
    is_inside_it = "BUILDKITE_AGENT_PID" not in environ and own_container()
    return None if is_inside_it else f"{label_key}={job_id}"


def _label_key(environ: Mapping[str, str]) -> str | None:
    for source, options in _plugins(environ):
        plugin = re.fullmatch(_DOCKER_PLUGIN, source)
        if not plugin:
            continue
        if not plugin["compose"]:
            return "com.buildkite.job-id"
        if isinstance(options, dict) and options.get("run"):  # without `run`, the plugin starts no container
            return "com.buildkite.job_id"
    return None


def _plugins(environ: Mapping[str, str]) -> list[tuple[str, object]]:
    """Returns the source and the options of each of the step's plugins."""
    plugins: list[tuple[str, object]] = []
    try:
        for entry in json.loads(environ.get("BUILDKITE_PLUGINS", "[]")):
            plugins += entry.items() if isinstance(entry, dict) else [(str(entry), None)]
    except (ValueError, TypeError, RecursionError):
        return []
    return plugins


BUILDKITE = CiSystem(
    "buildkite",
    signs=("BUILDKITE_JOB_ID",),
    key_variables=("BUILDKITE_JOB_ID",),
    describe=_describe,
    time_allowance=_time_allowance,
    is_default_branch=_is_default_branch,
    token_variables=(
        r"BUILDKITE_\w*(TOKEN|SECRET|PASSWORD|ACCESS_KEY)\w*",
        r"BUILDKITE_(PLUGINS|PLUGIN_.*|COMMAND|SCRIPT_PATH)",  # options and commands can hold any secret
    ),
    parent_variables=("BUILDKITE_TRACING_TRACEPARENT", "BUILDKITE_TRACING_TRACESTATE"),
    grpc_agent_variable="BUILDKITE_JOB_ID",
    process_variables=("BUILDKITE_JOB_ID",),
    container_label=_container_label,
    log_variable="BUILDKITE_JOB_LOG_TMPFILE",
    hook_commands={
        "buildkite-start": "ci_gpu.ci.buildkite.hooks.start",
        "buildkite-stop": "ci_gpu.ci.buildkite.hooks.stop",
        "buildkite-token": "ci_gpu.ci.buildkite.hooks.token",
    },
)
