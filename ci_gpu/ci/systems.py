"""The list of CI systems."""

import os
from collections.abc import Mapping

from ci_gpu.ci.buildkite.identity import BUILDKITE
from ci_gpu.ci.github.identity import GITHUB
from ci_gpu.ci.gitlab.identity import GITLAB
from ci_gpu.ci.jenkins.identity import JENKINS
from ci_gpu.ci.slurm.identity import SLURM
from ci_gpu.ci.system import CiSystem, reader

# Schedulers come last, so that a Slurm job inside a CI job is named after the CI job.
SYSTEMS = (BUILDKITE, GITHUB, GITLAB, JENKINS, SLURM)


def running_systems(environ: Mapping[str, str]) -> list[CiSystem]:
    """Finds all systems whose jobs have these variables."""
    read = reader(environ)
    return [system for system in SYSTEMS if system.is_running(read)]


def running_system(environ: Mapping[str, str]) -> CiSystem | None:
    """Finds the CI system whose job has these variables; None outside CI. If several fit, the first wins."""
    return next(iter(running_systems(environ)), None)


def system_title(name: str) -> str:
    """A system's name as a sentence shows it. A later release's recording may name one that is not listed."""
    titles = {system.name: system.title for system in SYSTEMS if system.title}
    return titles.get(name, name.capitalize())


def scheduler_node(environ: Mapping[str, str]) -> str:
    """The name that a scheduler has for this node. It is empty outside a scheduler's job."""
    read = reader(environ)
    return "".join(read(system.node_variable) for system in SYSTEMS if system.node_variable)


def sibling_task_pid(environ: Mapping[str, str]) -> int | None:
    """The pid of this task, if it is one of several that a scheduler has started on this node together."""
    pids = [system.sibling_task_pid(reader(environ)) for system in running_systems(environ)]
    return next(filter(None, pids), None)


def job_logs(environ: Mapping[str, str]) -> list[str]:
    """The paths of the files in which a CI system keeps this job's log."""
    paths = [environ.get(system.log_variable, "") for system in SYSTEMS if system.log_variable]
    return list(filter(os.path.isfile, paths))


def may_inherit_grpc_endpoint(environ: Mapping[str, str]) -> bool:
    """Whether the OTLP endpoint may come from a CI agent whose own default protocol is gRPC."""
    return any(system.grpc_agent_variable in environ for system in SYSTEMS if system.grpc_agent_variable)
