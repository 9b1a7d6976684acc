"""Buildkite."""

import json
import re
from collections.abc import Mapping

from ci_gpu.ci.system import Description, Read, System, public_url

# vLLM's receiver compares several of these with the claims in the job's OIDC token.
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
_DOCKER_PLUGIN = r"(?:.*/)?docker(-compose)?(?:-buildkite-plugin)?(?:\.git)?(?:#.*)?"


def _describe(read: Read) -> Description:
    job_id = read("BUILDKITE_JOB_ID")
    build_url = public_url(read("BUILDKITE_BUILD_URL"))
    pull_request = read("BUILDKITE_PULL_REQUEST")
    attributes: dict[str, str | int] = {key: read(name) for key, name in _ATTRIBUTES.items() if read(name)}
    if re.fullmatch("[0-9]{1,18}", number := read("BUILDKITE_BUILD_NUMBER")):
        attributes["buildkite.build.number"] = int(number)
    return Description(
        key="/".join(filter(None, (read("BUILDKITE_PIPELINE_SLUG"), _step(read)))),
        shard=f"{_step(read)} {read('BUILDKITE_PARALLEL_JOB')}".strip(),
        attempt=read("BUILDKITE_RETRY_COUNT") or "0",
        head_revision=read("BUILDKITE_COMMIT") if pull_request not in ("", "false") else "",
        job_id=job_id,
        job_name=read("BUILDKITE_LABEL") or read("BUILDKITE_STEP_KEY"),
        job_url=build_url and f"{build_url}#{job_id}",
        pipeline=read("BUILDKITE_PIPELINE_SLUG"),
        run_id=read("BUILDKITE_BUILD_ID"),
        run_url=build_url,
        worker_name=read("BUILDKITE_AGENT_NAME"),
        worker_id=read("BUILDKITE_AGENT_ID"),
        repository_url=read("BUILDKITE_REPO"),
        revision=read("BUILDKITE_COMMIT"),
        branch=read("BUILDKITE_BRANCH"),
        tag=read("BUILDKITE_TAG"),
        change_id="" if pull_request == "false" else pull_request,
        base_branch=read("BUILDKITE_PULL_REQUEST_BASE_BRANCH"),
        own_attributes=attributes,
    )


def _step(read: Read) -> str:
    """The legs of a matrix differ in their labels alone. A parallel job's label may have its number in it."""
    key = read("BUILDKITE_STEP_KEY")
    label = read("BUILDKITE_LABEL")
    if (index := read("BUILDKITE_PARALLEL_JOB")).isdecimal():
        return key or _without_number(label, int(index), read("BUILDKITE_PARALLEL_JOB_COUNT"))
    return f"{key} ({label})" if key and label and key != label else key or label


def _without_number(label: str, index: int, total: str) -> str:
    """Only where a label numbers its jobs: the 2 of "2 GPUs" is part of the name."""
    own = rf"\b0?(?:{index}|{index + 1})\b"
    for pattern, same in (
        (rf"{own}(\s*(?:/|of)\s*){re.escape(total)}\b", r"N\1N"),
        (rf"(?i)(#|\b(?:shard|part|group|split|job)[ _-]?){own}", r"\1N"),
        (rf"{own}(\W*)$", r"N\1"),
    ):
        if (changed := re.sub(pattern, same, label)) != label:
            return changed
    return label


def _is_default_branch(read: Read) -> bool:
    is_change = read("BUILDKITE_PULL_REQUEST") not in ("", "false")
    return not is_change and read("BUILDKITE_BRANCH") == read("BUILDKITE_PIPELINE_DEFAULT_BRANCH") != ""


def container_label(environ: Mapping[str, str]) -> str | None:
    """The label that the docker or docker-compose plugin puts on the container that runs the command."""
    job_id = environ.get("BUILDKITE_JOB_ID", "").strip()
    for source, options in _plugins(environ) if job_id else ():
        if not (match := re.fullmatch(_DOCKER_PLUGIN, source)):
            continue
        if not match[1]:
            return f"com.buildkite.job-id={job_id}"
        if isinstance(options, dict) and options.get("run"):
            return f"com.buildkite.job_id={job_id}"
    return None


def _plugins(environ: Mapping[str, str]) -> list[tuple[str, object]]:
    try:
        entries = json.loads(environ.get("BUILDKITE_PLUGINS") or "[]")
        return [pair for e in entries for pair in (e.items() if isinstance(e, dict) else [(str(e), None)])]
    except (ValueError, TypeError, RecursionError):
        return []


BUILDKITE = System(
    "buildkite",
    signs=("BUILDKITE_JOB_ID",),
    key_variables=("BUILDKITE_JOB_ID",),
    describe=_describe,
    is_default_branch=_is_default_branch,
    parent_variables=("BUILDKITE_TRACING_TRACEPARENT", "BUILDKITE_TRACING_TRACESTATE"),
)
