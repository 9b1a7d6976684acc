"""Describes GitLab CI and its jobs."""

from ci_gpu.ci.system import (
    CiSystem,
    JobDescription,
    Read,
    TimeAllowance,
    first_set,
    join_key,
    public_url,
    whole_number,
)


def _describe(read: Read) -> JobDescription:
    # The name of a parallel job ends with its number, as in "tests 2/4".
    shared_name = read("CI_JOB_NAME").removesuffix(f" {read('CI_NODE_INDEX')}/{read('CI_NODE_TOTAL')}")
    merge_request = read("CI_MERGE_REQUEST_IID")
    head_revision = first_set(read, "CI_MERGE_REQUEST_SOURCE_BRANCH_SHA", "CI_COMMIT_SHA")
    return JobDescription(
        key=join_key(read("CI_PROJECT_PATH"), shared_name),
        shard=read("CI_JOB_NAME"),
        attempt=read("CI_JOB_ID"),  # a retry gets a new and higher id
        head_revision=head_revision if merge_request else "",
        job_id=read("CI_JOB_ID"),
        job_name=read("CI_JOB_NAME"),
        job_url=public_url(read("CI_JOB_URL")),
        pipeline=first_set(read, "CI_PIPELINE_NAME", "CI_PROJECT_PATH"),
        run_id=read("CI_PIPELINE_ID"),
        run_url=public_url(read("CI_PIPELINE_URL")),
        worker_name=read("CI_RUNNER_DESCRIPTION"),
        worker_id=read("CI_RUNNER_ID"),
        repository_url=read("CI_PROJECT_URL"),
        revision=read("CI_COMMIT_SHA"),
        branch=read("CI_COMMIT_REF_NAME"),
        tag=read("CI_COMMIT_TAG"),
        change_id=merge_request,
        base_branch=read("CI_MERGE_REQUEST_TARGET_BRANCH_NAME"),
    )


def _time_allowance(read: Read) -> TimeAllowance | None:
    duration_s = whole_number(read("CI_JOB_TIMEOUT"))
    if not duration_s:
        return None
    from datetime import datetime

    try:
        start = datetime.fromisoformat(read("CI_JOB_STARTED_AT").replace("Z", "+00:00"))
    except ValueError:
        return TimeAllowance(duration_s)
    return TimeAllowance(duration_s, start.timestamp())


GITLAB = CiSystem(
    "gitlab",
    signs=("GITLAB_CI", "CI_JOB_ID"),
    key_variables=("CI_JOB_ID", "CI_SERVER_HOST"),
    describe=_describe,
    title="GitLab",
    time_allowance=_time_allowance,
    token_variables=(r"CI_(\w*_(TOKEN|PASSWORD)|JOB_JWT\w*|REPOSITORY_URL)",),
    parent_variables=("CI_TRACEPARENT", "CI_TRACESTATE"),
    process_variables=("CI_JOB_ID",),
)
