"""GitLab CI."""

from ci_gpu.ci.system import Description, Read, System, public_url


def _describe(read: Read) -> Description:
    name = read("CI_JOB_NAME").removesuffix(f" {read('CI_NODE_INDEX')}/{read('CI_NODE_TOTAL')}")
    return Description(
        key="/".join(filter(None, (read("CI_PROJECT_PATH"), name))),
        shard=read("CI_JOB_NAME"),
        attempt=read("CI_JOB_ID"),
        head_revision=read("CI_MERGE_REQUEST_IID")
        and (read("CI_MERGE_REQUEST_SOURCE_BRANCH_SHA") or read("CI_COMMIT_SHA")),
        job_id=read("CI_JOB_ID"),
        job_name=read("CI_JOB_NAME"),
        job_url=public_url(read("CI_JOB_URL")),
        pipeline=read("CI_PIPELINE_NAME") or read("CI_PROJECT_PATH"),
        run_id=read("CI_PIPELINE_ID"),
        run_url=public_url(read("CI_PIPELINE_URL")),
        worker_name=read("CI_RUNNER_DESCRIPTION"),
        worker_id=read("CI_RUNNER_ID"),
        repository_url=read("CI_PROJECT_URL"),
        revision=read("CI_COMMIT_SHA"),
        branch=read("CI_COMMIT_REF_NAME"),
        tag=read("CI_COMMIT_TAG"),
        change_id=read("CI_MERGE_REQUEST_IID"),
        base_branch=read("CI_MERGE_REQUEST_TARGET_BRANCH_NAME"),
    )


GITLAB = System(
    "gitlab",
    signs=("GITLAB_CI", "CI_JOB_ID"),
    key_variables=("CI_JOB_ID", "CI_SERVER_HOST"),
    describe=_describe,
    parent_variables=("CI_TRACEPARENT", "CI_TRACESTATE"),
)
