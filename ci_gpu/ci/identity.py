"""Identifies the current CI job, and the parent of its spans.

Only the environment variables that are named in this package are read.
"""

import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ci_gpu.ci.own_container import own_container
from ci_gpu.ci.system import CiSystem, JobDescription, Read, Redact, public_url, reader
from ci_gpu.ci.systems import SYSTEMS, running_system, running_systems
from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.job import Job, TraceParent

MAX_KEY_CHARACTERS = 1024
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64"}  # as OpenTelemetry names them
_TRACE_AND_SPAN_IDS = "(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})"
_TRACEPARENT = f"(?!ff)[0-9a-f]{{2}}-{_TRACE_AND_SPAN_IDS}-[0-9a-f]{{2}}"


def identify_job(environ: Mapping[str, str], root: str = "/", *, name: str | None = None) -> Job:
    """Describes the job that has this environment, with secrets redacted.

    `name` is the user's own name for the job. It replaces both the job's name and its key.
    """
    from ci_gpu.inprocess.redaction import Redactor  # slow to import, and most commands describe no job

    redact = Redactor(environ).redact_name
    name = redact(name) if name else None
    machine = os.uname()
    host = machine.nodename.encode(errors="replace").decode()
    resource = {"host.name": host, "host.arch": _ARCHITECTURES.get(machine.machine, machine.machine)}
    resource |= own_container(root)
    system = running_system(environ)
    if system is None:
        if name:
            resource |= {"cicd.pipeline.task.name": name, "ci.gpu.job.key": name}
        return Job(host, name=name, key=name, resource=resource)
    job = _describe_without_secrets(system, environ, redact)
    if name:
        job = job._replace(job_name=name, key=name)
    resource |= {key: value for key, value in _standard_attributes(job).items() if value}
    return Job(
        host,
        system=system.name,
        id=job.job_id,
        name=_none_if_empty(job.job_name),
        url=_none_if_empty(job.job_url),
        # Set the CI system's attributes on both the resource and the spans, since back ends differ in where
        # they look.
        resource={**resource, **job.own_attributes},
        span_attributes=job.own_attributes,
        signature=job_signature(environ),
        key=_none_if_empty(job.key),
        shard=_none_if_empty(job.shard),
        attempt=int(job.attempt) if re.fullmatch("[0-9]{1,18}", job.attempt) else None,
    )


def _describe_without_secrets(system: CiSystem, environ: Mapping[str, str], redact: Redact) -> JobDescription:
    public_json = {name: make_public(environ, redact) for name, make_public in system.json_variables.items()}
    job = system.describe(reader({**environ, **public_json}, redact, uncut=tuple(public_json)))
    return job._replace(key=job.key[:MAX_KEY_CHARACTERS], shard=job.shard[:MAX_KEY_CHARACTERS])


def _none_if_empty(text: str) -> str | None:
    return text or None


def _standard_attributes(job: JobDescription) -> dict[str, str]:
    """Returns the job's resource attributes, by OpenTelemetry's conventions. Unknown ones are empty."""
    repository_url = public_url(job.repository_url).rstrip("/").removesuffix(".git")
    repository_path = "/".join(repository_url.split("/")[3:])
    owner, _, repository = repository_path.rpartition("/")
    ref_name, ref_type = _head_ref(job)
    return {
        "cicd.pipeline.name": job.pipeline,
        "cicd.pipeline.run.id": job.run_id,
        "cicd.pipeline.run.url.full": job.run_url,
        "cicd.pipeline.task.name": job.job_name,
        "cicd.pipeline.task.run.id": job.job_id,
        "cicd.pipeline.task.run.url.full": job.job_url,
        "cicd.worker.id": job.worker_id,
        "cicd.worker.name": job.worker_name,
        "vcs.repository.url.full": repository_url,
        "vcs.repository.name": repository,
        "vcs.owner.name": owner,
        "vcs.ref.head.name": ref_name,
        "vcs.ref.head.type": ref_type,
        "vcs.ref.head.revision": job.revision,
        "vcs.ref.base.name": job.base_branch,
        "vcs.change.id": job.change_id,
        "ci.gpu.change.head_revision": job.head_revision,
        "ci.gpu.job.key": job.key,
    }


def _head_ref(job: JobDescription) -> tuple[str, str]:
    """Returns the name and the type of the Git ref that is being built."""
    if job.tag:
        return job.tag, "tag"
    if job.branch:
        return job.branch, "branch"
    return "", ""


def is_default_branch(environ: Mapping[str, str]) -> bool:
    """Whether this job is known to build the default branch, and to run no pull request's code."""
    system = running_system(environ)
    return system.is_default_branch(reader(environ)) if system else False


def job_folder(environ: Mapping[str, str]) -> str | None:
    """Returns a folder name that is unique to this job and the same in all its steps; None outside CI."""
    system = running_system(environ)
    if system is None:
        return None
    values = _key_values(system, environ)
    readable_id = re.sub("[^A-Za-z0-9-]", "_", values[0])[:40]
    checksum = zlib.crc32(os.fsencode("\n".join([*values, os.uname().nodename])))
    return f"{system.name}-{readable_id}-{checksum:08x}"


def _key_values(system: CiSystem, environ: Mapping[str, str]) -> list[str]:
    """Returns the values that identify a job. One CI job may submit several jobs to a scheduler."""
    names = list(system.key_variables)
    for other in running_systems(environ):
        if other.is_scheduler and other is not system:
            names += other.key_variables
    return list(map(reader(environ), names))


def job_signature(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the CI system's name, followed by a checksum of each variable that identifies a job.

    An unset variable has an empty checksum. The signature is empty outside CI.
    """
    system = running_system(environ)
    if system is None:
        return ()
    values = _key_values(system, environ)
    checksums = [f"{zlib.crc32(value.encode()):08x}" if value else "" for value in values]
    return (system.name, *checksums)


def may_be_same_job(signature: Sequence[str], other: Sequence[str]) -> bool:
    """Whether two results of `job_signature` agree wherever both have a value.

    A value that only one signature has is ignored, since a container may lack some of its job's variables.
    """
    pairs = zip(signature, other, strict=False)
    return all(own_part == other_part for own_part, other_part in pairs if "" not in (own_part, other_part))


class _OfferedParent(NamedTuple):
    """A trace context found in the job's variables."""

    variable: str
    ids: re.Match[str] | None  # groups 1 and 2 are the trace id and the span id; None if the value is invalid
    trace_state: str | None = None


def trace_parent(environ: Mapping[str, str], mode: str, warn: Warn) -> TraceParent | None:
    """Finds the parent for the job's spans. None means that ci-gpu's own job span is the root.

    `mode` is the value of the `parent` setting.
    """
    read = reader(environ)
    for system in SYSTEMS:
        if mode in system.named_parents:
            try:
                return system.named_parents[mode](read)
            except UserError as error:
                warn(f"{error}; using auto")
    for variable, ids, trace_state in _offered_parents(read):
        if ids:
            return TraceParent(ids[1], ids[2], variable, link_only=mode == "own", trace_state=trace_state)
        warn(f"{variable} is not a valid trace context; ignoring it")
    return None


def _offered_parents(read: Read) -> Iterator[_OfferedParent]:
    """Yields each trace context that is set, in order of precedence."""
    vllm_ids = f"{read('CI_INFRA_TRACE_ID')}-{read('CI_INFRA_COMMAND_SPAN_ID')}"
    if vllm_ids != "-":
        yield _OfferedParent("CI_INFRA_TRACE_ID", re.fullmatch(_TRACE_AND_SPAN_IDS, vllm_ids.lower()))
    systems_pairs = [system.parent_variables for system in SYSTEMS if system.parent_variables]
    for parent_variable, state_variable in [("TRACEPARENT", "TRACESTATE"), *systems_pairs]:
        text = read(parent_variable).lower()
        if not text:
            continue
        # Versions of the format after 00 may add fields.
        later_fields = "" if text.startswith("00") else "(?:-.*)?"
        ids = re.fullmatch(_TRACEPARENT + later_fields, text)
        yield _OfferedParent(parent_variable, ids, _none_if_empty(read(state_variable)))
