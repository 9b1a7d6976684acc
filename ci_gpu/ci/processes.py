"""Determines which processes belong to a CI job, from the variables and names that CI systems give them."""

from collections.abc import Mapping

from ci_gpu.ci.systems import SYSTEMS

Environ = Mapping[bytes, bytes]
"""A process's variables, as /proc gives them."""

JOB_PROCESS_NAMES = frozenset(system.job_process_name for system in SYSTEMS if system.job_process_name)
"""The names of processes that last for one job, and are the parents of its steps."""

_CLEANUP_VARIABLES = frozenset(system.cleanup_variable for system in SYSTEMS)
_IdVariables = tuple[bytes, list[bytes]]  # a system's prefix of ids, and the names of its process variables


def _id_variables(*, of_schedulers: bool) -> list[_IdVariables]:
    return [
        (system.process_id_prefix.encode(), [name.encode() for name in system.process_variables])
        for system in SYSTEMS
        if system.process_variables and system.is_scheduler == of_schedulers
    ]


# Encoded in advance, since every new process on the host is compared with these values.
_OF_CI_SYSTEMS = _id_variables(of_schedulers=False)
_OF_SCHEDULERS = _id_variables(of_schedulers=True)


def is_same_job(own: Environ, other: Environ) -> bool | None:
    """Whether two processes belong to one job. None unless both have an id from the same system.

    One CI job may submit several Slurm jobs, and one Slurm job may host several CI jobs, so either kind of id
    can tell two jobs apart.
    """
    answers = {_have_same_id(own, other, _OF_CI_SYSTEMS), _have_same_id(own, other, _OF_SCHEDULERS)}
    if False in answers:
        return False
    return True if True in answers else None


def _have_same_id(own: Environ, other: Environ, systems: list[_IdVariables]) -> bool | None:
    answer = None
    for id_prefix, names in systems:
        id_name = names[0]
        if not (_has_id(own, id_name, id_prefix) and _has_id(other, id_name, id_prefix)):
            continue
        shared_names = [name for name in names if own.get(name) and other.get(name)]
        if all(own[name] == other[name] for name in shared_names):
            return True
        answer = False
    return answer


def _has_id(environ: Environ, name: bytes, prefix: bytes) -> bool:
    job_id = environ.get(name)
    return job_id.startswith(prefix) if job_id else False


def without_cleanup_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Removes the variables by which a CI system finds the processes to kill after a job."""
    return {name: value for name, value in environ.items() if name not in _CLEANUP_VARIABLES}
