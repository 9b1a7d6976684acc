"""Values that both the job's own Python and the rest of ci-gpu use."""

DIED = "died"  # the outcome of a test whose process exited before the test ended
INBOX_VARIABLE = "CI_GPU_INBOX"
PLAN_VARIABLE = "CI_GPU_PLAN"
GROUP_VARIABLE = "CI_GPU_PLAN_GROUP"
TORCH_PEAK_VARIABLE = "CI_GPU_TORCH_PEAK"
PYTHON_HOOK_VARIABLE = "CI_GPU_PYTHON_HOOK"
NO_TESTS_VARIABLE = "CI_GPU_HOOK_ONLY"  # If this is not empty, the inbox is for the hook, and not for tests.
# This variable holds the `procfs.identity` of the process that runs the tests.
TEST_PROCESS_VARIABLE = "CI_GPU_TEST_PROCESS"
# The variable for a process's rank, with that for the number of ranks. Inner launchers come first.
LAUNCHER_VARIABLES = {
    b"RANK": b"WORLD_SIZE",  # torchrun, DeepSpeed and Accelerate
    b"OMPI_COMM_WORLD_RANK": b"OMPI_COMM_WORLD_SIZE",  # Open MPI
    b"PMI_RANK": b"PMI_SIZE",  # MPICH and Intel MPI
    b"SLURM_PROCID": b"SLURM_STEP_NUM_TASKS",  # srun
}
CONTEXT_BYTES = 1 << 30  # the memory assumed for a process outside its allocator, until it is measured
LEAST_KEPT_BYTES = 1 << 16  # Smaller leaks are not tracked: it would take 16,000 tests to leak a GiB.
HEADROOM_SHARE = 0.1  # the safety margin that is added to a size that must fit on a device
OFF_WORDS = ("0", "false", "no", "off", "n")  # the values that turn a switch off
IMPORTS = "(imports)"  # the fixture name for the memory that importing the tests keeps
RERUNS = "reruns"  # the `Mark.session` of a command whose purpose is to repeat earlier tests
