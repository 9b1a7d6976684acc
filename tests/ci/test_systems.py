"""What the rest of ci-gpu learns from the CI systems' descriptions."""

import importlib

import pytest

from ci_gpu.ci.processes import is_same_job, without_cleanup_variables
from ci_gpu.ci.systems import SYSTEMS, may_inherit_grpc_endpoint
from ci_gpu.command.definition import Command
from tests.ci.jobs import BUILDKITE, GITHUB

BRANCH = "BUILD_TAG=jenkins-a-1 NODE_NAME=n EXECUTOR_NUMBER="


def environ(text):
    return dict(entry.split(b"=") for entry in text.encode().split())


@pytest.mark.parametrize(
    ("own", "other", "expected"),
    [
        ("RUNNER_TRACKING_ID=1", "RUNNER_TRACKING_ID=1", True),
        ("BUILDKITE_JOB_ID=1", "BUILDKITE_JOB_ID=2", False),
        ("BUILDKITE_JOB_ID=1", "CI_JOB_ID=1", None),
        ("CI_JOB_ID=", "CI_JOB_ID=", None),
        ("BUILDKITE_JOB_ID=1 CI_JOB_ID=5", "BUILDKITE_JOB_ID=2 CI_JOB_ID=5", True),
        ("SLURM_JOB_ID=7", "SLURM_JOB_ID=7", True),
        ("CI_JOB_ID=5 SLURM_JOB_ID=7", "CI_JOB_ID=5 SLURM_JOB_ID=8", False),  # one CI job submitted both
        ("CI_JOB_ID=5 SLURM_JOB_ID=7", "CI_JOB_ID=6 SLURM_JOB_ID=7", False),  # a runner in an allocation
        ("CI_JOB_ID=5 SLURM_JOB_ID=7", "CI_JOB_ID=5", True),
        (BRANCH + "0", BRANCH + "1", False),
        (BRANCH + "0", "BUILD_TAG=jenkins-a-1", True),
        ("BUILD_TAG=latest", "BUILD_TAG=latest", None),
    ],
)
def test_whether_two_processes_are_of_one_job(own, other, expected):
    assert is_same_job(environ(own), environ(other)) is expected


def test_what_must_outlive_a_job_loses_only_the_runners_mark():
    assert GITHUB.keys() - without_cleanup_variables(GITHUB).keys() == {"RUNNER_TRACKING_ID"}


def test_only_buildkites_agent_passes_on_a_grpc_endpoint():
    assert [may_inherit_grpc_endpoint(each) for each in (BUILDKITE, GITHUB, {})] == [True, False, False]


def test_every_declared_hook_is_a_command():
    hooks = [(system, *hook) for system in SYSTEMS for hook in system.hook_commands.items()]
    assert hooks
    for system, name, module in hooks:
        assert name.startswith(f"{system.name}-")
        assert isinstance(importlib.import_module(module).main, Command)
