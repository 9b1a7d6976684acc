"""The description that each CI system declares, and helpers for writing one."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ci_gpu.model.job import Attributes, TraceParent

_MAX_VALUE_CHARACTERS = 1024

Read = Callable[[str], str]
"""Gives the value of an environment variable, trimmed and cut to length. It is empty if that is unset."""

Redact = Callable[[str], str]
"""Takes the secrets out of a text."""


class JobDescription(NamedTuple):
    """A job in its CI system's words. What the system does not say is empty."""

    job_id: str
    job_name: str
    job_url: str
    pipeline: str
    run_id: str
    run_url: str
    worker_name: str
    repository_url: str
    revision: str
    branch: str = ""
    tag: str = ""
    change_id: str = ""
    base_branch: str = ""
    worker_id: str = ""
    own_attributes: Attributes = {}  # in the system's own namespace
    key: str = ""  # the same in every build, and for all shards of the job
    shard: str = ""  # tells the jobs of one build apart, and is the same in each attempt
    attempt: str = ""  # a number that is higher in a later attempt
    head_revision: str = ""  # of a pull request, whose `revision` may be a merge commit


class CiSystem(NamedTuple):
    """All that the rest of ci-gpu knows about one CI system. Only the first four fields are required.

    Every sampler and probe imports these descriptions, so anything heavy is named here and imported later.
    """

    name: str
    # Variables that are all set in each of its jobs.
    signs: tuple[str, ...]
    # Variables that together tell one job from all others on a host.
    key_variables: tuple[str, ...]
    # Reads the job's description from its variables.
    describe: Callable[[Read], JobDescription]

    # Whether this is a build of the default branch that runs no pull request's code.
    is_default_branch: Callable[[Read], bool] = lambda _read: False
    # Variables that hold JSON, which is of no use in part. Each has a function that takes the secrets out of
    # its value and keeps it JSON.
    json_variables: Mapping[str, Callable[[Mapping[str, str], Redact], str]] = {}
    # Regular expressions for the names of variables that may hold its credentials.
    token_variables: tuple[str, ...] = ()

    # Its own variables for the job's traceparent and tracestate.
    parent_variables: tuple[str, str] | None = None
    # Values of the setting `parent`, each with a function that gives that parent or raises UserError.
    named_parents: Mapping[str, Callable[[Read], TraceParent]] = {}
    # Set if the OTLP endpoint may be inherited from the system's agent, whose default protocol is gRPC.
    grpc_agent_variable: str | None = None

    # Variables that all processes of a job inherit. The first is the job's id; any others narrow it down.
    process_variables: tuple[str, ...] = ()
    # What that id begins with, if other programs set a variable of the same name.
    process_id_prefix: str = ""
    # The name of a process that lasts for one job, and is the parent of its steps.
    job_process_name: str | None = None
    # The variable by which the system finds the processes that it kills after a job.
    cleanup_variable: str | None = None
    # Gives the label, as KEY=VALUE, of a container in which the system will run the job's command.
    container_label: Callable[[Mapping[str, str]], str | None] = lambda _environ: None

    # A module whose `watch(environ, pid, clock)` gives a `steps.StepWatcher`.
    steps_module: str | None = None
    # The commands behind its action or plugin, each with the module whose `main` it is. Their names begin
    # with the system's. The action of one release calls the `ci-gpu` on PATH, which may be of another, so
    # these names and their flags must never change.
    hook_commands: Mapping[str, str] = {}

    def is_running(self, read: Read) -> bool:
        """Whether these are the variables of one of this system's jobs."""
        return all(map(read, self.signs))


def reader(environ: Mapping[str, str], redact: Redact = str, uncut: tuple[str, ...] = ()) -> Read:
    """Makes a `Read` for these variables. Each value goes through `redact` before it is cut to length."""

    def read(name: str) -> str:
        value = redact(environ.get(name, "")).strip()
        if name not in uncut:
            value = value[:_MAX_VALUE_CHARACTERS]
        # Bytes that are not UTF-8 arrive as lone surrogates, which no encoder accepts.
        return value.encode(errors="replace").decode()

    return read


def first_set(read: Read, *names: str) -> str:
    """Gives the value of the first of these variables that is not empty."""
    return next(filter(None, map(read, names)), "")


def join_key(*parts: str) -> str:
    """Joins the parts of a job's key with slashes, leaving out the empty ones."""
    return "/".join(filter(None, parts))


def public_url(url: str) -> str:
    """Removes a URL's user, password, query and fragment. Git's `user@host:path` becomes an https address."""
    scheme, has_scheme, rest = url.partition("://")
    if not has_scheme:
        scp_like = re.fullmatch(r"(?:.*@)?([\w.-]+):/?([^@]+)", url)
        if not scp_like:
            return ""
        scheme = "https"
        rest = "/".join(scp_like.groups())
    credentials = r"[^/]*@"
    password_with_slash = r"[^/]*:(?!\d*(/|$)).*@"
    if re.match(f"{credentials}|{password_with_slash}", rest):
        rest = rest.rpartition("@")[2]
    return f"{scheme}://{re.split('[?#]', rest)[0]}"
