"""Jenkins. Its OpenTelemetry plugin sets the standard TRACEPARENT."""

from ci_gpu.ci.system import Description, Read, System, public_url


def _describe(read: Read) -> Description:
    build_url = public_url(read("BUILD_URL"))
    project = read("JOB_NAME").rpartition("/")[0] if read("BRANCH_NAME") or read("CHANGE_ID") else ""
    return Description(
        key="/".join(filter(None, (project or read("JOB_NAME"), read("STAGE_NAME")))),
        shard=read("STAGE_NAME"),
        job_id=read("BUILD_TAG") or f"{read('JOB_NAME')}-{read('BUILD_NUMBER')}",
        job_name=read("STAGE_NAME") or read("JOB_NAME"),
        job_url=build_url,
        pipeline=read("JOB_NAME"),
        run_id=read("BUILD_NUMBER"),
        run_url=build_url,
        worker_name=read("NODE_NAME"),
        repository_url=read("GIT_URL"),
        revision=read("GIT_COMMIT"),
        branch=read("CHANGE_BRANCH") or read("BRANCH_NAME") or read("GIT_BRANCH"),
        tag=read("TAG_NAME"),
        change_id=read("CHANGE_ID"),
        base_branch=read("CHANGE_TARGET"),
    )


JENKINS = System(
    "jenkins",
    signs=("JENKINS_URL", "BUILD_NUMBER"),
    # Parallel branches of one build differ in their executor and workspace.
    key_variables=("BUILD_NUMBER", "JOB_NAME", "JENKINS_URL", "NODE_NAME", "EXECUTOR_NUMBER", "WORKSPACE"),
    describe=_describe,
)
