"""Describes Slurm and its jobs."""

from collections.abc import Mapping

from ci_gpu.ci.system import CiSystem, JobDescription, Read, TimeAllowance, first_set, reader, whole_number

_UNLIMITED_S = 365 * 24 * 3600  # a job without a limit is said to end this long after its start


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
    return _allowance_between(read("SLURM_JOB_START_TIME"), read("SLURM_JOB_END_TIME"))


def _ask_time_allowance(environ: Mapping[str, str]) -> TimeAllowance | None:
    read = reader(environ)
    if read("SLURM_JOB_END_TIME"):
        return None
    from ci_gpu.ci.slurm.queue import start_and_end

    return _allowance_between(*start_and_end(read("SLURM_JOB_ID"), environ))


def _allowance_between(start: str, end: str) -> TimeAllowance | None:
    start_s = whole_number(start)
    end_s = whole_number(end)
    if not start_s or not end_s or not 0 < end_s - start_s < _UNLIMITED_S:
        return None
    return TimeAllowance(end_s - start_s, start_s)


def _sibling_task_pid(read: Read) -> int | None:
    has_siblings = "," in read("SLURM_GTIDS")  # the ids of the step's tasks on this node
    return whole_number(read("SLURM_TASK_PID")) if has_siblings else None


SLURM = CiSystem(
    "slurm",
    signs=("SLURM_JOB_ID",),
    key_variables=("SLURM_JOB_ID",),
    describe=_describe,
    is_scheduler=True,
    node_variable="SLURMD_NODENAME",
    sibling_task_pid=_sibling_task_pid,
    time_allowance=_time_allowance,
    ask_time_allowance=_ask_time_allowance,
    token_variables=("SLURM_JWT",),
    process_variables=("SLURM_JOB_ID",),
)
