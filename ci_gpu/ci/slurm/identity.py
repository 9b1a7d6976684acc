"""Describes Slurm and its jobs."""

from ci_gpu.ci.system import CiSystem, JobDescription, Read, TimeAllowance, first_set, whole_number


def _describe(read: Read) -> JobDescription:
    name = read("SLURM_JOB_NAME")
    restart_count = read("SLURM_RESTART_COUNT")
    return JobDescription(
        key=name,
        shard=f"{name} {read('SLURM_ARRAY_TASK_ID')}".strip(),
        attempt=restart_count if restart_count else "0",
        job_id=read("SLURM_JOB_ID"),
        job_name=name,
        job_url="",
        pipeline="",
        run_id=first_set(read, "SLURM_ARRAY_JOB_ID", "SLURM_JOB_ID"),  # an array's tasks are its shards
        run_url="",
        worker_name=read("SLURMD_NODENAME"),
        repository_url="",
        revision="",
    )


def _time_allowance(read: Read) -> TimeAllowance | None:
    start_s = whole_number(read("SLURM_JOB_START_TIME"))
    end_s = whole_number(read("SLURM_JOB_END_TIME"))
    if not start_s or not end_s or end_s <= start_s:
        return None
    return TimeAllowance(end_s - start_s, start_s)


SLURM = CiSystem(
    "slurm",
    signs=("SLURM_JOB_ID",),
    key_variables=("SLURM_JOB_ID",),
    describe=_describe,
    is_scheduler=True,
    time_allowance=_time_allowance,
    token_variables=("SLURM_JWT",),
    process_variables=("SLURM_JOB_ID",),
)
