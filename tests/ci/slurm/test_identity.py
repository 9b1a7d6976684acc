"""Slurm's jobs, alone and inside a CI job."""

import pytest

from ci_gpu.ci.identity import identify_job, job_folder, job_signature, may_be_same_job
from ci_gpu.ci.system import TimeAllowance
from ci_gpu.ci.systems import running_system
from tests.ci.jobs import BUILDKITE

SLURM = {"SLURM_JOB_ID": "4711", "SLURM_JOB_NAME": "nightly", "SLURMD_NODENAME": "gpu-3"}


def test_a_job_is_known_by_its_id_and_name():
    job = identify_job(SLURM)
    assert (job.system, job.id, job.name, job.key, job.attempt) == ("slurm", "4711", "nightly", "nightly", 0)


def test_the_tasks_of_an_array_are_shards_of_one_build():
    job = identify_job(SLURM | {"SLURM_ARRAY_JOB_ID": "4700", "SLURM_ARRAY_TASK_ID": "3"})
    assert (job.key, job.shard, job.resource["cicd.pipeline.run.id"]) == ("nightly", "nightly 3", "4700")


def test_jobs_that_one_ci_job_submits_have_its_name_but_recordings_of_their_own():
    first = BUILDKITE | SLURM
    second = first | {"SLURM_JOB_ID": "4712"}
    assert identify_job(first).key == identify_job(BUILDKITE).key
    assert job_folder(first) != job_folder(second)
    assert not may_be_same_job(job_signature(first), job_signature(second))
    assert may_be_same_job(job_signature(first), job_signature(BUILDKITE))


@pytest.mark.parametrize(
    ("squeue", "allowance"),
    [
        ("echo 4712 1000 1060; echo 4711 1000 2800", TimeAllowance(1800, 1000)),
        ("echo 4711 1000 NONE", None),
        ("echo 4711 1000 31537000", None),  # a year, which stands for no limit
        ("echo 'Invalid job id' >&2; exit 1", None),
    ],
)
def test_an_older_slurm_is_asked_for_the_time_limit(tmp_path, squeue, allowance):
    (tmp_path / "squeue").write_text(f"#!/bin/sh\n{squeue}")
    (tmp_path / "squeue").chmod(0o755)
    environ = SLURM | {"PATH": str(tmp_path)}
    assert running_system(environ).ask_time_allowance(environ) == allowance
    assert running_system(environ).ask_time_allowance(environ | {"SLURM_JOB_END_TIME": "2800"}) is None
