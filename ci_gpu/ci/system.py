"""What every CI system's file provides, and the helpers that they share."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ci_gpu.model.job import Attributes

_MAX_CHARACTERS = 1024


class Description(NamedTuple):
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
    own_attributes: Attributes = {}
    key: str = ""  # the same in every build, and for all shards of the job
    shard: str = ""  # tells the jobs of one build apart, and is the same in each attempt
    attempt: str = ""  # a number that is higher in a later one
    head_revision: str = ""  # of a pull request, whose `revision` may be a merge commit


Read = Callable[[str], str]
"""Gives a variable's value, tidied; empty if it is unset."""


class System(NamedTuple):
    """How to recognize one CI system, and read its variables."""

    name: str
    signs: tuple[str, ...]  # variables that are all set in its jobs
    key_variables: tuple[str, ...]  # together they tell one job from all others on a host
    describe: Callable[[Read], Description]
    parent_variables: tuple[str, str] | None = None  # its own traceparent and tracestate
    is_default_branch: Callable[[Read], bool] = lambda _: False  # and no pull request's code is run


def reader(environ: Mapping[str, str], redact: Callable[[str], str] = str) -> Read:
    """Reads the variables. Each value goes through `redact` before it is cut."""

    def read(name: str) -> str:
        most = None if name.endswith("_MATRIX") else _MAX_CHARACTERS  # JSON, which is no use in part
        value = redact(environ.get(name, "")).strip()[:most]
        # Bytes that are not UTF-8 arrive as lone surrogates, which no encoder accepts.
        return value.encode(errors="replace").decode()

    return read


def public_url(url: str) -> str:
    """Without user, password, query and fragment. Git's `user@host:path` becomes an https address."""
    scheme, found, rest = url.partition("://")
    if not found:
        scp_like = re.fullmatch(r"(?:.*@)?([\w.-]+):/?([^@]+)", url)
        if not scp_like:
            return ""
        scheme = "https"
        rest = "/".join(scp_like.groups())
    if re.match(r"[^/]*@|[^/]*:(?!\d*(/|$)).*@", rest):  # the second: a password with a bare slash
        rest = rest.rpartition("@")[2]
    return f"{scheme}://{re.split('[?#]', rest)[0]}"
