"""Describes Jenkins and its jobs. Its OpenTelemetry plugin sets the standard TRACEPARENT."""

from ci_gpu.ci.system import CiSystem, JobDescription, Read, first_set, join_key, public_url


def _describe(read: Read) -> JobDescription:
    build_url = public_url(read("BUILD_URL"))
    return JobDescription(
        key=join_key(_project(read), read("STAGE_NAME")),
        shard=read("STAGE_NAME"),
        job_id=read("BUILD_TAG") or f"{read('JOB_NAME')}-{read('BUILD_NUMBER')}",
        job_name=first_set(read, "STAGE_NAME", "JOB_NAME"),
        job_url=build_url,
        pipeline=read("JOB_NAME"),
        run_id=read("BUILD_NUMBER"),
        run_url=build_url,
        worker_name=read("NODE_NAME"),
        repository_url=read("GIT_URL"),
        revision=read("GIT_COMMIT"),
        branch=first_set(read, "CHANGE_BRANCH", "BRANCH_NAME", "GIT_BRANCH"),
        tag=read("TAG_NAME"),
        change_id=read("CHANGE_ID"),
        base_branch=read("CHANGE_TARGET"),
    )


def _project(read: Read) -> str:
    """Returns the job's name without the branch, which a multibranch project adds after a slash."""
    job_name = read("JOB_NAME")
    is_multibranch = bool(first_set(read, "BRANCH_NAME", "CHANGE_ID"))
    project = job_name.rpartition("/")[0] if is_multibranch else ""
    return project or job_name


JENKINS = CiSystem(
    "jenkins",
    signs=("JENKINS_URL", "BUILD_NUMBER"),
    # Parallel branches of one build differ in their executor and workspace.
    key_variables=("BUILD_NUMBER", "JOB_NAME", "JENKINS_URL", "NODE_NAME", "EXECUTOR_NUMBER", "WORKSPACE"),
    describe=_describe,
    token_variables=(r"JENKINS_(SECRET|API_TOKEN)",),
    # The parallel branches of a build share BUILD_TAG, so the node and the executor are needed too.
    process_variables=("BUILD_TAG", "NODE_NAME", "EXECUTOR_NUMBER"),
    process_id_prefix="jenkins-",
)
