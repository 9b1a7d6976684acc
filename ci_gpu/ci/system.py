"""The description that each CI system declares, and helpers for writing one."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ci_gpu.model.job import Attributes, TraceParent

_MAX_VALUE_CHARACTERS = 1024

Read = Callable[[str], str]
"""A function that returns an environment variable's value, stripped and truncated, or "" if it is unset."""

Redact = Callable[[str], str]
"""A function that removes the secrets from a string."""


class JobDescription(NamedTuple):
    """A job as its CI system describes it. Fields that the system does not provide are empty."""

    job_id: str
    job_name: str
    job_url: str
    pipeline: str
    run_id: str  # the id of the build or workflow run that the job is part of
    run_url: str
    worker_name: str
    repository_url: str
    revision: str
    branch: str = ""
    tag: str = ""
    change_id: str = ""  # the number of the pull or merge request
    base_branch: str = ""
    worker_id: str = ""
    own_attributes: Attributes = {}  # attributes in the CI system's own namespace, such as buildkite.*
    key: str = ""  # the same in every build, and for all shards of the job
    shard: str = ""  # distinguishes the jobs of one build, and is the same in each attempt
    attempt: str = ""  # a number that is higher in a later attempt
    head_revision: str = ""  # a pull request's head commit, since its `revision` may be a merge commit


class TimeAllowance(NamedTuple):
    """How long a system lets a job run."""

    duration_s: int
    start_s: float | None = None  # the Unix time from which it counts, if the system gives that


class CiSystem(NamedTuple):
    """Everything that the rest of ci-gpu knows about one CI system. Only the first four fields are required.

    Every sampler and probe imports these declarations, so modules that are slow to import are given by name
    and imported on demand.
    """

    name: str
    # The system is detected when all of these variables are set.
    signs: tuple[str, ...]
    # Variables whose values together distinguish one job from all other jobs on a host.
    key_variables: tuple[str, ...]
    # Reads the job's description from its variables.
    describe: Callable[[Read], JobDescription]

    # The name in a sentence, if that is not just `name` with a capital.
    title: str = ""
    # Whether it is a cluster's scheduler. Its jobs can run inside another system's jobs, and the reverse.
    is_scheduler: bool = False
    # The variable that names this node, for a scheduler whose jobs can run on several.
    node_variable: str | None = None
    # Returns the pid of this task, if the scheduler has started several tasks on this node together.
    sibling_task_pid: Callable[[Read], int | None] = lambda _read: None
    # Reads the job's time limit, if it has one.
    time_allowance: Callable[[Read], TimeAllowance | None] = lambda _read: None
    # Asks the system's own program for a limit that the variables do not have.
    ask_time_allowance: Callable[[Mapping[str, str]], TimeAllowance | None] = lambda _environ: None
    # Whether this is a build of the default branch that runs no pull request's code.
    is_default_branch: Callable[[Read], bool] = lambda _read: False
    # Variables that hold JSON, and so must not be truncated. Each maps to a function that redacts its secrets
    # while keeping it valid JSON.
    json_variables: Mapping[str, Callable[[Mapping[str, str], Redact], str]] = {}
    # Regular expressions for the names of variables that may hold the system's credentials.
    token_variables: tuple[str, ...] = ()

    # The names of the system's own variables for the job's traceparent and tracestate.
    parent_variables: tuple[str, str] | None = None
    # Extra values for the `parent` setting. Each maps to a function that returns the parent or raises
    # UserError.
    named_parents: Mapping[str, Callable[[Read], TraceParent]] = {}
    # If this variable is set, the OTLP endpoint may be inherited from the system's agent, whose default
    # protocol is gRPC.
    grpc_agent_variable: str | None = None

    # Variables that all processes of a job inherit. The first holds the job's id. Any others distinguish jobs
    # that share an id.
    process_variables: tuple[str, ...] = ()
    # The prefix that the job's id must have, for a variable name that other programs also use.
    process_id_prefix: str = ""
    # The name of a process that lasts for one job, and is the parent of its steps.
    job_process_name: str | None = None
    # The variable by which the system finds the processes that it kills after a job.
    cleanup_variable: str | None = None
    # Returns the label, as KEY=VALUE, of a container in which the system will run the job's command.
    container_label: Callable[[Mapping[str, str]], str | None] = lambda _environ: None

    # The variable that names a file with the job's own log, where the system offers one.
    log_variable: str | None = None
    # A module whose `watch(environ, pid, clock)` gives a `steps.StepWatcher`.
    steps_module: str | None = None
    # The commands behind the system's action or plugin, each mapped to the module that has its `main`.
    # Command names begin with the system's name. An action may call a `ci-gpu` from a different release, so
    # these names and their flags must never change.
    hook_commands: Mapping[str, str] = {}

    def is_running(self, read: Read) -> bool:
        """Whether the environment is that of a job in this CI system."""
        return all(map(read, self.signs))


def reader(environ: Mapping[str, str], redact: Redact = str, uncut: tuple[str, ...] = ()) -> Read:
    """Returns a `Read` for this environment.

    Each value is redacted and then truncated, unless the variable is listed in `uncut`.
    """

    def read(name: str) -> str:
        value = redact(environ.get(name, "")).strip()
        if name not in uncut:
            value = value[:_MAX_VALUE_CHARACTERS]
        # Replace lone surrogates, which represent bytes that are not UTF-8 and which no encoder accepts.
        return value.encode(errors="replace").decode()

    return read


def first_set(read: Read, *names: str) -> str:
    """Returns the value of the first of these variables that is not empty."""
    return next(filter(None, map(read, names)), "")


def whole_number(text: str) -> int | None:
    """Parses a count of seconds or minutes. Any other text, such as "false", gives None."""
    return int(text) if re.fullmatch("[0-9]{1,10}", text) else None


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
