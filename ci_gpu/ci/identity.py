"""Which job this is, and where its spans hang. Only the variables named in this package are read."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence

from ci_gpu.ci.buildkite.identity import BUILDKITE
from ci_gpu.ci.github.identity import GITHUB, receiver_parent, with_public_matrix
from ci_gpu.ci.gitlab.identity import GITLAB
from ci_gpu.ci.jenkins.identity import JENKINS
from ci_gpu.ci.own_container import own_container
from ci_gpu.ci.system import Description, Read, System, public_url, reader
from ci_gpu.inprocess.redaction import Redactor
from ci_gpu.model.errors import Warn
from ci_gpu.model.job import Job, TraceParent

_SYSTEMS = (BUILDKITE, GITHUB, GITLAB, JENKINS)
MAX_KEY_CHARACTERS = 1024
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64"}
_IDS = "(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})"
_TRACEPARENT = f"(?!ff)[0-9a-f]{{2}}-{_IDS}-[0-9a-f]{{2}}"


def identify_job(environ: Mapping[str, str], root: str = "/", *, name: str | None = None) -> Job:
    """The job that has these variables, without its secrets.

    `name` is the user's, and stands for the job's name and its key.
    """
    redact = Redactor(environ).redact_name
    read = reader(with_public_matrix(environ, redact), redact)
    name = redact(name) if name else None
    machine = os.uname()
    host = machine.nodename.encode(errors="replace").decode()
    resource = {"host.name": host, "host.arch": _ARCHITECTURES.get(machine.machine, machine.machine)}
    resource |= own_container(root)
    system = _system(read)
    if system is None:
        named = {"cicd.pipeline.task.name": name, "ci.gpu.job.key": name} if name else {}
        return Job(host, name=name, key=name, resource=resource | named)
    job = system.describe(read)
    job = job._replace(job_name=name or job.job_name, key=name or job.key[:MAX_KEY_CHARACTERS])
    known = {key: value for key, value in _attributes(job).items() if value}
    own = job.own_attributes  # some back ends look for these on the resource, and others on the span
    return Job(
        host,
        system.name,
        job.job_id,
        job.job_name or None,
        job.job_url or None,
        {**resource, **known, **own},
        own,
        job_signature(environ),
        key=job.key or None,
        shard=job.shard[:MAX_KEY_CHARACTERS] or None,
        attempt=int(job.attempt) if re.fullmatch("[0-9]{1,18}", job.attempt) else None,
    )


def is_default_branch(environ: Mapping[str, str]) -> bool:
    system = _system(read := reader(environ))
    return bool(system and system.is_default_branch(read))


def job_folder(environ: Mapping[str, str]) -> str | None:
    """A file name that all steps of this job share with no other job on the host; None outside CI."""
    read = reader(environ)
    system = _system(read)
    if system is None:
        return None
    values = [read(name) for name in system.key_variables]
    checksum = zlib.crc32(os.fsencode("\n".join([*values, os.uname().nodename])))
    return f"{system.name}-{re.sub('[^A-Za-z0-9-]', '_', values[0])[:40]}-{checksum:08x}"


def job_signature(environ: Mapping[str, str]) -> tuple[str, ...]:
    """The CI system, and a checksum of each variable that tells its jobs apart. Empty outside CI."""
    read = reader(environ)
    system = _system(read)
    values = map(read, system.key_variables) if system else ()
    return (
        (system.name, *(value and f"{zlib.crc32(value.encode()):08x}" for value in values)) if system else ()
    )


def may_be_same_job(signature: Sequence[str], other: Sequence[str]) -> bool:
    """What only one of them has decides nothing: a container may lack some of its job's variables."""
    return all(a == b or not (a and b) for a, b in zip(signature, other, strict=False))


def trace_parent(environ: Mapping[str, str], mode: str, warn: Warn) -> TraceParent | None:
    """None: ci-gpu's own job span is the root. `mode` is the `parent` setting."""
    read = reader(environ)
    if mode == "github-receiver":
        if parent := receiver_parent(read):
            return parent
        warn("the parent github-receiver needs GITHUB_RUN_ID; using auto")
    for origin, ids, state in _offered_parents(read):
        if ids:
            return TraceParent(ids[1], ids[2], origin, mode == "own", state or None)
        warn(f"{origin} is not a valid trace context; ignoring it")
    return None


def _offered_parents(read: Read) -> Iterator[tuple[str, re.Match[str] | None, str]]:
    """Each origin that is set, best first, with its ids if they are valid and its trace state."""
    vllm_ids = f"{read('CI_INFRA_TRACE_ID')}-{read('CI_INFRA_COMMAND_SPAN_ID')}"
    if vllm_ids != "-":
        yield "CI_INFRA_TRACE_ID", re.fullmatch(_IDS, vllm_ids.lower()), ""
    pairs = [("TRACEPARENT", "TRACESTATE"), *(s.parent_variables for s in _SYSTEMS if s.parent_variables)]
    for variable, state_variable in pairs:
        if text := read(variable).lower():
            later_fields = "" if text.startswith("00") else "(?:-.*)?"
            yield variable, re.fullmatch(_TRACEPARENT + later_fields, text), read(state_variable)


def _system(read: Read) -> System | None:
    return next((system for system in _SYSTEMS if all(map(read, system.signs))), None)


def _attributes(job: Description) -> dict[str, str]:
    repository_url = public_url(job.repository_url).rstrip("/").removesuffix(".git")
    *owners, repository = repository_url.split("/")[3:] or [""]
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
        "vcs.owner.name": "/".join(owners),
        "vcs.ref.head.name": job.tag or job.branch,
        "vcs.ref.head.type": "tag" if job.tag else job.branch and "branch",
        "vcs.ref.head.revision": job.revision,
        "vcs.ref.base.name": job.base_branch,
        "vcs.change.id": job.change_id,
        "ci.gpu.change.head_revision": job.head_revision,
        "ci.gpu.job.key": job.key,
    }
