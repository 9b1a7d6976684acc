"""Values that both the job's own Python and the rest of ci-gpu use."""

DIED = "died"  # the outcome of a test whose process went before it ended
TEST_PROCESS_VARIABLE = "CI_GPU_TEST_PROCESS"  # `procfs.identity` of the process that runs the tests
CONTEXT_BYTES = 1 << 30  # stands for what a process holds outside its allocator, until that is read
LEAST_KEPT_BYTES = 1 << 16  # less is not followed: it would take 16,000 tests to leak a GiB
HEADROOM_SHARE = 0.1  # of a size that is to fit on a device
OFF_WORDS = ("0", "false", "no", "off", "n")  # the values that turn a switch off
